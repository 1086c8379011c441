//! Finds out what a network predicts by asking it.

use anyhow::{Result, ensure};

use crate::backend::{Device, DeviceOptions};
use crate::bundle::names::{DENOISER, PREDICTION, SAMPLE, TIMESTEP};
use crate::bundle::{Bundle, Input, Output};
use crate::checkpoint::adapter::WeightChanges;
use crate::process::Prediction;
use crate::progress::Progress;
use crate::sampler::Generator;

/// At the last timestep a sample is nearly all noise. So a network that predicts the noise gives its input back, and
/// one that predicts v = αε − σx₀ gives a blurred image that has next to nothing in common with it.
///
/// It runs at the model's usual size, whose pack the first image then finds ready.
pub fn prediction(bundle: &Bundle, progress: &Progress) -> Result<Prediction> {
    let manifest = bundle.manifest();
    let signature = manifest.signature(DENOISER, manifest.sample_shape)?;
    let mut noise = vec![0.0; signature.input(SAMPLE)?.len()];
    Generator::new(0).fill(&mut noise);
    let last_timestep = (manifest.schedule.num_train_timesteps - 1) as f32;
    let inputs = signature.inputs.iter().map(|spec| match spec.name.as_str() {
        SAMPLE => Input::floats(SAMPLE, &noise[..]),
        TIMESTEP => Input::floats(TIMESTEP, vec![last_timestep]),
        name => Input::floats(name, vec![0.0; spec.len()]),
    });

    let device = Device::new(DeviceOptions { low_memory: true, ..Default::default() })?;
    let mut network = device.load(bundle.denoiser(), &WeightChanges::default(), &signature, 1, progress)?;
    let mut output = vec![0.0; noise.len()];
    network.run(&inputs.collect::<Vec<_>>(), &mut [Output { name: PREDICTION, values: &mut output }])?;
    let times_noise = |values: &[f32]| values.iter().zip(&noise).map(|(value, noise)| value * noise).sum::<f32>();
    let slope = times_noise(&output) / times_noise(&noise);
    ensure!(slope.is_finite(), "the U-Net returns NaN or infinity, so its weights are damaged; use another checkpoint");
    Ok(if slope > 0.5 { Prediction::Epsilon } else { Prediction::V })
}
