//! A bundle's denoising network as the samplers see it: with its prompts, and its variances.

use anyhow::{Context, Result};

use crate::backend::Network;
use crate::process::Schedule;
use crate::sampler::{CleanVariances, Denoiser};

/// Where the variance of the clean image comes from.
#[derive(Clone)]
pub enum Variances {
    Table(CleanVariances),
    /// The network's second output, which is the variance of its estimate of the noise.
    Head(Schedule),
}

/// What the text encoder made of the prompts.
#[derive(Clone)]
pub struct Guidance {
    pub prompt: Vec<f32>,
    /// What to steer away from, and how far, unless the prompt alone is followed.
    pub negative: Option<(Vec<f32>, f32)>,
}

pub struct Guide<'a> {
    network: &'a mut dyn Network,
    guidance: Option<&'a Guidance>,
    variances: Option<&'a Variances>,
    image_len: usize,
    timestep: f32,
    /// The head's output, and the prediction for the negative prompt.
    head: Vec<f32>,
    unguided: Vec<f32>,
}

impl<'a> Guide<'a> {
    pub fn new(
        network: &'a mut dyn Network,
        image_len: usize,
        guidance: Option<&'a Guidance>,
        variances: Option<&'a Variances>,
    ) -> Self {
        Self { network, guidance, variances, image_len, timestep: 0.0, head: Vec::new(), unguided: Vec::new() }
    }

    /// Runs any number of images, a batch at a time.
    fn run(&mut self, samples: &[f32], context: Option<&[f32]>, predictions: &mut [f32]) -> Result<()> {
        let (len, has_head) =
            (self.network.batch_size() * self.image_len, matches!(self.variances, Some(Variances::Head(_))));
        self.head.resize(usize::from(has_head) * samples.len(), 0.0);
        let mut heads = self.head.chunks_mut(len);
        for (samples, predictions) in samples.chunks(len).zip(predictions.chunks_mut(len)) {
            let inputs = [samples, &[self.timestep], context.unwrap_or_default()];
            let mut outputs = [predictions, heads.next().unwrap_or_default()];
            self.network
                .run(&inputs[..2 + usize::from(context.is_some())], &mut outputs[..1 + usize::from(has_head)])?;
        }
        Ok(())
    }
}

impl Denoiser for Guide<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.timestep = timestep;
        let Some(Guidance { prompt, negative: Some((negative, scale)) }) = self.guidance else {
            return self.run(samples, self.guidance.map(|guidance| &guidance.prompt[..]), predictions);
        };
        let mut unguided = std::mem::take(&mut self.unguided);
        unguided.resize(samples.len(), 0.0);
        self.run(samples, Some(negative), &mut unguided)?;
        self.run(samples, Some(prompt), predictions)?;
        predictions
            .iter_mut()
            .zip(&unguided)
            .for_each(|(guided, unguided)| *guided = unguided + scale * (*guided - unguided));
        self.unguided = unguided;
        Ok(())
    }

    fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
        match self.variances.context("this model has no estimate of its variance")? {
            Variances::Table(table) => variances.fill(table.at(self.timestep)),
            Variances::Head(schedule) => {
                let factor = schedule.at(self.timestep.into()).rho().powi(2) as f32;
                variances.iter_mut().zip(&self.head).for_each(|(variance, head)| *variance = factor * head);
            }
        }
        Ok(())
    }
}
