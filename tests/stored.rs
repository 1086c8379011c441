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

fn copy(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy(&entry.path(), &to.join(entry.file_name()));
        } else {
            std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

/// A copy of the first bundle, with a fixture as one of its folders.
fn bundle_with(stored: &str, name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture("bundle-v1"), folder.path());
    copy(&fixture(stored), &folder.path().join(name));
    folder
}

#[cfg(feature = "text")]
fn prompted() -> Request {
    Request { prompt: Some("The cat!".into()), ..ddim() }
}

#[test]
fn bundle_1_gives_diffusers_image_on_every_instruction_set() {
    for instructions in InstructionSet::available() {
        for (precision, least_db) in [(Precision::F32, 90.0), (Precision::Auto, 50.0), (Precision::Int8, 35.0)] {
            let mut options = at(precision);
            options.device.instructions = Some(instructions);
            let image = Model::load(fixture("bundle-v1"), options).unwrap().generate(&ddim()).unwrap();
            let db = decibels(image, "bundle-v1-ddim-leading-5-seed-7.npy");
            assert!(db >= least_db, "{instructions} in {precision}: {db} dB");
        }
    }
}

#[cfg(feature = "text")]
#[test]
fn bundle_2_gives_diffusers_image_and_has_its_head() {
    let model = Model::load(fixture("bundle-v2"), at(Precision::F32)).unwrap();
    let request = prompted();
    let image = model.generate(&request).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "bundle-v2-ddim-leading-5-seed-7.npy") >= 70.0);
    assert_ne!(model.generate(&Request { variance: Some(fewstep::Variance::Npr), ..request }).unwrap(), image);
}

#[test]
fn table_1_gives_its_image() {
    let bundle = bundle_with("tables-v1", "tables");
    let request = Request { seed: 7, steps: Some(3), sampler: Sampler::Fitted, ..Default::default() };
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
    training.lora_rank = Some(1);
    training.iterations = 6;
    training.batch_size = 2;
    training.learning_rate = Some(0.02);
    let (sender, notes) = std::sync::mpsc::channel();
    let progress = fewstep::Progress::new(move |event| sender.send(format!("{event:?}")).unwrap());
    fewstep::finetune(fixture("bundle-v1"), LoadOptions { progress, ..at(Precision::F32) }, &training).unwrap();
    assert!(notes.try_iter().any(|note| note.contains("resuming from step 3")));
    let image = Model::load(run.path(), at(Precision::F32)).unwrap().generate(&ddim()).unwrap();
    assert!(decibels(image, "adapter-v1-ddim-leading-5-seed-7.npy") >= 55.0);
}

#[cfg(feature = "text")]
#[test]
fn bundle_3_gives_diffusers_image_from_fp16() {
    let image = Model::load(fixture("bundle-v3"), at(Precision::F32)).unwrap().generate(&prompted()).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "checkpoint-fp16-ddim-leading-5-seed-7.npy") >= 70.0);
}

#[cfg(feature = "text")]
#[test]
fn bundle_4_gives_diffusers_image_with_two_text_encoders() {
    let image = Model::load(fixture("bundle-v4"), at(Precision::F32)).unwrap().generate(&prompted()).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "bundle-v4-ddim-leading-5-seed-7.npy") >= 70.0);
}

#[cfg(feature = "text")]
#[test]
fn a_bundle_of_only_packs_gives_diffusers_image_and_other_sizes() {
    let model = Model::load(fixture("bundle-v4-packed"), LoadOptions::default()).unwrap();
    let image = model.generate(&prompted()).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "checkpoint-fp16-ddim-leading-5-seed-7.npy") >= 60.0);
    assert_eq!(model.generate(&Request { width: Some(22), ..prompted() }).unwrap().shape()[3], 22);
}

#[cfg(feature = "text")]
#[test]
fn a_table_and_an_adapter_from_a_widened_checkpoint_still_match_it() {
    let folder = tempfile::tempdir().unwrap();
    fewstep::export(fixture("checkpoint-fp16"), folder.path(), &Default::default()).unwrap();
    copy(&fixture("tables-0.3.0-fp16"), &folder.path().join("tables"));
    assert_eq!(fewstep::inspect(folder.path()).unwrap().fitted_steps, [3]);

    let options = LoadOptions { lora: Some(fixture("adapter-0.3.0-fp16.safetensors")), ..at(Precision::F32) };
    let image = Model::load(fixture("checkpoint-fp16"), options).unwrap().generate(&prompted()).unwrap();
    assert!(decibels(image, "run-0.3.0-fp16-seed-7.npy") >= 70.0);
}

#[cfg(all(feature = "text", feature = "train"))]
#[test]
fn a_run_on_a_widened_checkpoint_resumes_from_the_fp16_one() {
    let folder = tempfile::tempdir().unwrap();
    let mut training = fewstep::Training::new(folder.path().join("data"), folder.path().join("run"));
    copy(&fixture("run-0.3.0-fp16"), &training.output);
    copy(&fixture("pictures"), &training.data);
    for number in 0..2 {
        std::fs::write(training.data.join(format!("{number}.txt")), format!("cat {number}")).unwrap();
    }
    training.lora_rank = Some(1);
    training.iterations = 4;
    training.batch_size = 2;
    training.learning_rate = Some(0.05);
    let (sender, notes) = std::sync::mpsc::channel();
    let progress = fewstep::Progress::new(move |event| sender.send(format!("{event:?}")).unwrap());
    fewstep::finetune(fixture("checkpoint-fp16"), LoadOptions { progress, ..at(Precision::F32) }, &training).unwrap();
    assert!(notes.try_iter().any(|note| note.contains("resuming from step 2")));
    let image = Model::load(&training.output, at(Precision::F32)).unwrap().generate(&prompted()).unwrap();
    assert!(decibels(image, "run-0.3.0-fp16-seed-7.npy") >= 55.0);
}

#[cfg(feature = "text")]
#[test]
fn a_loaded_model_outlives_its_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    copy(&fixture("checkpoint-fp16"), folder.path());
    let model = Model::load(folder.path(), at(Precision::F32)).unwrap();
    folder.close().unwrap();
    let image = model.generate(&prompted()).unwrap();
    assert!(decibels(image.clamp(-1.0, 1.0), "checkpoint-fp16-ddim-leading-5-seed-7.npy") >= 70.0);
}
