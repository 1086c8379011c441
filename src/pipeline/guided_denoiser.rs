//! A bundle's denoising network as the samplers see it: with its conditioning, its guidance and its variances.

use anyhow::{Context, Result};
use tract_onnx::prelude::TVec;

use crate::backend::Network;
use crate::bundle::names::{PREDICTION, SAMPLE, TIMESTEP};
use crate::bundle::{Input, Output};
use crate::family::Conditioning;
use crate::process::Schedule;
use crate::sampler::{CleanVariances, Denoiser};

/// Where the variance of the clean image comes from.
pub enum Variances {
    Table(CleanVariances),
    /// Another output of the network, which is the variance of its estimate of the noise.
    Head {
        output: String,
        schedule: Schedule,
    },
}

/// Classifier-free guidance (Ho and Salimans 2022).
pub struct Guidance {
    pub conditioning: Conditioning,
    /// Without it, the conditioning alone is followed.
    pub negative: Option<NegativeGuidance>,
}

/// What to steer away from, and how far.
pub struct NegativeGuidance {
    pub conditioning: Conditioning,
    pub scale: f32,
}

pub struct GuidedDenoiser<'a> {
    network: &'a mut dyn Network,
    guidance: &'a Guidance,
    variances: Option<&'a Variances>,
    sample_len: usize,
    /// An input of a sample's size that each image has its own of, in place of the conditioning's.
    own_input: Option<Input<'static>>,
    /// That of the last evaluation, as are the two buffers.
    timestep: f32,
    head_values: Vec<f32>,
    negative_predictions: Vec<f32>,
}

impl<'a> GuidedDenoiser<'a> {
    pub fn new(
        network: &'a mut dyn Network,
        sample_len: usize,
        guidance: &'a Guidance,
        variances: Option<&'a Variances>,
    ) -> Self {
        Self {
            network,
            guidance,
            variances,
            sample_len,
            own_input: None,
            timestep: 0.0,
            head_values: Vec::new(),
            negative_predictions: Vec::new(),
        }
    }

    pub fn set_own_input(&mut self, input: Input<'static>) {
        self.own_input = Some(input);
    }

    /// Runs any number of images, a batch at a time.
    fn run(&mut self, samples: &[f32], conditioning: &Conditioning, predictions: &mut [f32]) -> Result<()> {
        let timestep = [self.timestep];
        let batch_len = self.network.batch_size() * self.sample_len;
        for start in (0..samples.len()).step_by(batch_len) {
            let batch = start..samples.len().min(start + batch_len);
            let mut inputs: TVec<Input> = conditioning.iter().map(Input::borrowed).collect();
            if let Some(own) = &self.own_input {
                inputs.retain(|input| input.name != own.name);
                inputs.push(Input { values: own.values.slice(batch.clone()), ..own.borrowed() });
            }
            inputs.push(Input::floats(SAMPLE, &samples[batch.clone()]));
            inputs.push(Input::floats(TIMESTEP, &timestep[..]));
            let mut outputs: TVec<Output> = TVec::new();
            outputs.push(Output { name: PREDICTION, values: &mut predictions[batch.clone()] });
            if let Some(Variances::Head { output, .. }) = self.variances {
                self.head_values.resize(samples.len(), 0.0);
                outputs.push(Output { name: output, values: &mut self.head_values[batch] });
            }
            self.network.run(&inputs, &mut outputs)?;
        }
        Ok(())
    }
}

impl Denoiser for GuidedDenoiser<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.timestep = timestep;
        let guidance = self.guidance;
        let Some(negative) = &guidance.negative else { return self.run(samples, &guidance.conditioning, predictions) };
        let mut negative_predictions = std::mem::take(&mut self.negative_predictions);
        negative_predictions.resize(samples.len(), 0.0);
        self.run(samples, &negative.conditioning, &mut negative_predictions)?;
        self.run(samples, &guidance.conditioning, predictions)?;
        for (guided, unguided) in predictions.iter_mut().zip(&negative_predictions) {
            *guided = unguided + negative.scale * (*guided - unguided);
        }
        self.negative_predictions = negative_predictions;
        Ok(())
    }

    fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
        match self.variances.context("this model has no estimate of its variance")? {
            Variances::Table(table) => variances.fill(table.at(self.timestep)),
            Variances::Head { schedule, .. } => {
                let factor = schedule.at(self.timestep.into()).rho().powi(2) as f32;
                for (variance, of_noise) in variances.iter_mut().zip(&self.head_values) {
                    *variance = factor * of_noise;
                }
            }
        }
        Ok(())
    }
}
