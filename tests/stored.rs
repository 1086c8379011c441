//! What users stored in each format version opens, and gives what it gave, with no Python at hand.

use std::path::{Path, PathBuf};

use fewstep::{DeviceOptions, InstructionSet, LoadOptions, Model, Precision, Request, Sampler, Spacing};
use ndarray::Array4;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn ddim() -> Request {
    Request { seed: 7, steps: Some(5), sampler: Sampler::Ddim, spacing: Some(Spacing::Leading), ..Default::default() }
}

fn at(precision: Precision) -> LoadOptions {
    LoadOptions { device: DeviceOptions { precision, ..Default::default() }, ..Default::default() }
}

fn decibels(image: Array4<f32>, expected: &str) -> f32 {
    let expected: Array4<f32> = ndarray_npy::read_npy(fixture(expected)).unwrap();
    10.0 * (4.0 / (image - &expected).pow2().mean().unwrap()).log10()
}

/// A copy of the first bundle, with a fixture as one of its folders.
fn bundle_with(stored: &str, name: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    std::fs::create_dir(copy.path().join(name)).unwrap();
    for (from, to) in [("bundle-v1", ""), (stored, name)] {
        for file in fixture(from).read_dir().unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), copy.path().join(to).join(file.file_name())).unwrap();
        }
    }
    copy
}

#[test]
fn bundle_1_gives_diffusers_image_on_every_instruction_set() {
    for instructions in InstructionSet::available() {
        for (precision, least_db) in [(Precision::F32, 90.0), (Precision::Auto, 50.0), (Precision::Int8, 35.0)] {
            let mut options = at(precision);
            options.device.instructions = Some(instructions);
            let has_bytes = matches!(
                instructions,
                InstructionSet::Avx2Vnni | InstructionSet::Avx512Vnni | InstructionSet::NeonFp16
            );
            let image = Model::load(fixture("bundle-v1"), options).unwrap().generate(&ddim());
            assert_eq!(image.is_ok(), has_bytes || precision != Precision::Int8);
            let db = image.map_or(least_db, |image| decibels(image, "bundle-v1-ddim-leading-5-seed-7.npy"));
            assert!(db >= least_db, "{instructions} in {precision}: {db} dB");
        }
    }
}

#[cfg(feature = "text")]
#[test]
fn bundle_2_gives_diffusers_image_and_has_its_head() {
    let (model, request) = (
        Model::load(fixture("bundle-v2"), at(Precision::F32)).unwrap(),
        Request { prompt: Some("The cat!".into()), ..ddim() },
    );
    let image = model.generate(&request).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "bundle-v2-ddim-leading-5-seed-7.npy") >= 70.0);
    assert_ne!(model.generate(&Request { variance: Some(fewstep::Variance::Npr), ..request }).unwrap(), image);
}

#[test]
fn table_1_gives_its_image() {
    let (bundle, request) = (
        bundle_with("tables-v1", "tables"),
        Request { seed: 7, steps: Some(3), sampler: Sampler::Fitted, ..Default::default() },
    );
    let image = Model::load(bundle.path(), at(Precision::F32)).unwrap().generate(&request).unwrap();
    assert!(decibels(image, "tables-v1-seed-7.npy") >= 80.0);
}

#[test]
fn adapter_1_gives_its_image() {
    let options = LoadOptions { lora: Some(fixture("adapter-v1.safetensors")), ..at(Precision::F32) };
    let image = Model::load(fixture("bundle-v1"), options).unwrap().generate(&ddim()).unwrap();
    assert!(decibels(image, "adapter-v1-ddim-leading-5-seed-7.npy") >= 80.0);
}

#[cfg(feature = "train")]
#[test]
fn checkpoint_1_resumes_to_the_unbroken_run_s_model() {
    let run = bundle_with("training-v1", "training");
    let mut training = fewstep::Training::new(fixture("pictures"), run.path());
    (training.lora_rank, training.iterations, training.batch_size, training.learning_rate) =
        (Some(1), 6, 2, Some(0.02));
    let (sender, notes) = std::sync::mpsc::channel();
    let progress = fewstep::Progress::new(move |event| sender.send(format!("{event:?}")).unwrap());
    fewstep::finetune(fixture("bundle-v1"), LoadOptions { progress, ..at(Precision::F32) }, &training).unwrap();
    assert!(notes.try_iter().any(|note| note.contains("resuming from step 3")));
    let image = Model::load(run.path(), at(Precision::F32)).unwrap().generate(&ddim()).unwrap();
    assert!(decibels(image, "adapter-v1-ddim-leading-5-seed-7.npy") >= 55.0);
}
