//! A bundle of each format version opens and gives diffusers' image, with no Python at hand.

use fewstep::{
    DeviceOptions, InstructionSet, InvalidRequest, LoadOptions, Model, Precision, Request, Sampler, Spacing,
};
use ndarray::{Array4, s};

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn generate(device: DeviceOptions, request: &Request) -> anyhow::Result<Array4<f32>> {
    Model::load(fixture("bundle-v1"), LoadOptions { device, ..Default::default() })?.generate(request)
}

#[test]
fn version_1_gives_diffusers_image_on_every_instruction_set() {
    let expected: Array4<f32> = ndarray_npy::read_npy(fixture("bundle-v1-ddim-leading-5-seed-7.npy")).unwrap();
    let request = Request {
        seed: 7,
        steps: Some(5),
        sampler: Sampler::Ddim,
        spacing: Some(Spacing::Leading),
        ..Default::default()
    };
    for instructions in InstructionSet::available() {
        for (precision, least_db) in [(Precision::F32, 90.0), (Precision::Auto, 50.0)] {
            let image =
                generate(DeviceOptions { instructions: Some(instructions), precision, ..Default::default() }, &request)
                    .unwrap();
            let db = 10.0 * (4.0 / (image - &expected).pow2().mean().unwrap()).log10();
            assert!(db >= least_db, "{instructions} in {precision}: {db} dB");
        }
    }
}

#[test]
fn an_image_of_a_batch_equals_its_seed_alone_at_any_thread_count() {
    let request =
        Request { count: 18, seed: 100, steps: Some(3), sampler: Sampler::Ddim, eta: Some(1.0), ..Default::default() };
    let on = |threads| DeviceOptions { threads: Some(threads), ..Default::default() };
    let batch = generate(on(2), &request).unwrap();
    for (number, threads) in [(0, 1), (5, 3), (17, 7)] {
        let alone = generate(on(threads), &Request { count: 1, seed: 100 + number as u64, ..request.clone() }).unwrap();
        assert_eq!(alone, batch.slice(s![number..=number, .., .., ..]));
    }
    assert_ne!(batch.slice(s![0, .., .., ..]), batch.slice(s![1, .., .., ..]));
}

#[test]
fn a_wrong_request_can_be_told_from_a_failure() {
    let refused = generate(DeviceOptions::default(), &Request { steps: Some(1001), ..Default::default() }).unwrap_err();
    assert!(refused.is::<InvalidRequest>());
    assert!(!Model::load(fixture("absent"), LoadOptions::default()).err().unwrap().is::<InvalidRequest>());
}
