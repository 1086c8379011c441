//! Gradients of whole networks against finite differences. PyTorch's are compared in `tests/python`.

use serde_json::{Value, json};

use super::mode::Mode;
use super::state::State;
use crate::backend::cpu::tape::{Tape, TapeOptions};
use crate::bundle::names::{DENOISER, PREDICTION, SAMPLE, TIMESTEP};
use crate::bundle::{Bundle, BundleCache, Input, Storage};
use crate::family::Untrained;
use crate::sampler::Generator;
use crate::{DeviceOptions, InstructionSet, Precision, Progress};

const IMAGES: usize = 3;
const TIMESTEPS: [f32; IMAGES] = [10.0, 400.5, 990.0];

fn network(changes: Value) -> Bundle {
    let mut config = json!({
        "sample_size": [12, 8], "in_channels": 2, "out_channels": 2, "block_out_channels": [12, 20], "layers_per_block": 1,
        "down_block_types": ["AttnDownBlock2D", "DownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
        "norm_num_groups": 4, "attention_head_dim": 4,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let network = Untrained { config: file.path().into(), seed: 1 };
    let folder = BundleCache::folder("gradients", &[network.name().as_bytes()]).unwrap();
    let progress = Progress::default();
    let get = |cache: &mut BundleCache| cache.get(&folder, Storage::Refer, |writer| network.build(writer, &progress));
    BundleCache::repairing(&progress, get).unwrap()
}

fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; len];
    Generator::new(seed).fill(&mut values);
    values
}

fn dot(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn inputs<'a>(samples: &'a [f32], timesteps: &'a [f32]) -> [Input<'a>; 2] {
    [Input::floats(TIMESTEP, timesteps), Input::floats(SAMPLE, samples)]
}

/// A network whose loss is its output dotted with fixed noise.
struct Probe {
    tape: Tape,
    state: State,
    samples: Vec<f32>,
}

impl Probe {
    fn new(bundle: &Bundle, device: &DeviceOptions, budget: usize) -> Self {
        let signature = bundle.manifest().signature(DENOISER, bundle.manifest().sample_shape).unwrap();
        let options = TapeOptions {
            is_trained: &|_| true,
            keeps_gradients: true,
            input_gradients: true,
            batch_size: IMAGES,
            memory_budget: budget,
        };
        let tape = Tape::new(bundle.denoiser(), &signature, device, &options).unwrap();
        let mut state = State::new(bundle.denoiser().weights().unwrap(), tape.trained(), Mode::FromScratch, 0).unwrap();
        // A norm starts as the identity, which would hide a mistake in its weights.
        for (_, tensor) in state.tensors.iter_mut().filter(|(name, _)| name.contains("norm")) {
            tensor.values.iter_mut().zip(noise(64, 2)).for_each(|(value, noise)| *value += 0.3 * noise);
        }
        Self { tape, state, samples: noise(IMAGES * signature.input(SAMPLE).unwrap().len(), 3) }
    }

    fn loss(&mut self, timesteps: [f32; IMAGES]) -> f64 {
        let mut output = self.samples.clone();
        self.tape.forward(&self.state, &inputs(&self.samples, &timesteps)).unwrap();
        self.tape.output(PREDICTION, &mut output).unwrap();
        dot(&output, &noise(output.len(), 4))
    }

    fn gradients(&mut self) -> Vec<Vec<f32>> {
        let len = self.tape.images() * self.samples.len() / IMAGES;
        let seeds = noise(self.samples.len(), 4);
        for ((samples, timesteps), seeds) in
            self.samples.chunks(len).zip(TIMESTEPS.chunks(self.tape.images())).zip(seeds.chunks(len))
        {
            self.tape.forward(&self.state, &inputs(samples, timesteps)).unwrap();
            self.tape.backward(&mut self.state, PREDICTION, seeds).unwrap();
        }
        self.tape.gradients().tensors.into_iter().map(Vec::from).collect()
    }

    /// Checks a gradient's length against the loss's slope along it and along a random direction.
    fn check(&mut self, name: &str, gradient: &[f32], values: impl Fn(&mut Self) -> &mut Vec<f32>) {
        let start = values(self).clone();
        let length = dot(gradient, gradient).sqrt();
        for direction in [gradient.to_vec(), noise(gradient.len(), 5)] {
            let step = 0.005 / dot(&direction, &direction).sqrt().max(1e-20);
            let [ahead, behind] = [step, -step].map(|step| {
                *values(self) =
                    start.iter().zip(&direction).map(|(value, direction)| value + step as f32 * direction).collect();
                self.loss(TIMESTEPS)
            });
            let measured = (ahead - behind) / 0.01;
            let expected = dot(gradient, &direction) * step / 0.005;
            assert!((measured - expected).abs() < 3e-3 * length + 4e-3, "{name}: {measured} for {expected}");
        }
        *values(self) = start;
    }
}

fn exact() -> DeviceOptions {
    DeviceOptions { precision: Precision::F32, threads: Some(1), ..Default::default() }
}

#[test]
fn every_gradient_agrees_with_finite_differences() {
    let others = json!({
        "resnet_time_scale_shift": "scale_shift", "downsample_type": "resnet", "upsample_type": "resnet",
        "mid_block_scale_factor": 1.5, "center_input_sample": true, "attention_head_dim": null,
    });
    // Emulation is too slow for every tensor.
    let every = if cfg!(target_arch = "x86_64") { 1 } else { 17 };
    for bundle in [network(json!({"downsample_padding": 0})), network(others)] {
        let mut probe = Probe::new(&bundle, &exact(), usize::MAX);
        assert_eq!(probe.tape.trained().values().sum::<usize>(), bundle.manifest().parameters);
        let gradients = probe.gradients();
        let mut of_samples = probe.samples.clone();
        probe.tape.input_gradient(SAMPLE, &mut of_samples).unwrap();
        probe.check("sample", &of_samples, |probe| &mut probe.samples);
        for (name, gradient) in probe.tape.trained().clone().keys().zip(gradients).step_by(every) {
            probe.check(name, &gradient, |probe| &mut probe.state.tensors.get_mut(name).unwrap().values);
        }
    }
}

#[test]
fn every_instruction_set_precision_and_memory_budget_gives_the_same_gradients() {
    // Enough tokens for two chunks of attention, and enough tiles for both Winograd sizes.
    let bundle = network(json!({"sample_size": [20, 14]}));
    let expected = Probe::new(&bundle, &exact(), usize::MAX).gradients().concat();
    let error = |device: &DeviceOptions, budget: usize| {
        let gradients = Probe::new(&bundle, device, budget).gradients().concat();
        let difference: Vec<f32> = gradients.iter().zip(&expected).map(|(a, b)| a - b).collect();
        (dot(&difference, &difference) / dot(&expected, &expected)).sqrt()
    };
    assert_eq!(error(&DeviceOptions { threads: Some(3), ..exact() }, usize::MAX), 0.0);
    assert!(Probe::new(&bundle, &exact(), 0).tape.images() == 1 && error(&exact(), 0) < 1e-5);
    for instructions in InstructionSet::available() {
        assert!(
            error(&DeviceOptions { instructions: Some(instructions), ..exact() }, usize::MAX) < 1e-4,
            "{instructions}"
        );
        let fastest = DeviceOptions { instructions: Some(instructions), ..Default::default() };
        assert!(error(&fastest, usize::MAX) < if cfg!(target_arch = "x86_64") { 5e-3 } else { 5e-2 }, "{instructions}");
    }
}
