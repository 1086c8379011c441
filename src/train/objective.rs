//! The losses: DDPM's (Ho et al. 2020), and those of the two variance heads (Bao et al. 2022). Each is a mean
//! squared error, so an objective is the output that it is taken on and a target for that.

use super::mode::Mode;
use crate::bundle::names::{PREDICTION, head_output};
use crate::process::{Blur, Schedule};
use crate::sampler::{Generator, Variance};

#[derive(Clone, Copy)]
pub enum Objective {
    /// The network's prediction, against what its schedule says that it predicts.
    Denoising,
    /// SN-DPM's head. Its estimate of ε² is ε̂² plus the head, so like the other it learns the variance of ε itself.
    SquaredNoise,
    /// NPR-DPM's head, against the squared error of the predicted noise.
    NoiseResidual,
}

/// The forward process, applied to training images.
pub struct Noising {
    schedule: Schedule,
    blur: Option<Blur>,
}

/// Images on their way into noise, one after another.
#[derive(Default)]
pub struct NoisyBatch {
    pub noisy: Vec<f32>,
    pub timesteps: Vec<f32>,
    clean: Vec<f32>,
    noise: Vec<f32>,
}

impl Noising {
    pub fn new(schedule: &Schedule, shape: [usize; 3]) -> Self {
        Self { schedule: schedule.clone(), blur: Blur::new(schedule, shape) }
    }

    /// Adds image number `index` of `count`. Each takes its time from its own share of the schedule,
    /// which is as uniform as independent times are, and makes the loss less noisy.
    pub fn add(
        &mut self,
        batch: &mut NoisyBatch,
        image: &[f32],
        index: usize,
        count: usize,
        generator: &mut Generator,
    ) {
        let share = (index as f64 + f64::from(generator.uniform())) / count as f64;
        let level = self.schedule.at((share * self.schedule.len() as f64).floor());
        let start = batch.noisy.len();
        batch.timesteps.push(level.index as f32);
        batch.clean.extend(image);
        batch.noisy.extend(image);
        batch.noise.resize(batch.noisy.len(), 0.0);
        generator.fill(&mut batch.noise[start..]);
        if let Some(blur) = &mut self.blur {
            blur.apply(&mut batch.noisy[start..], level.index);
        }
        for (value, noise) in batch.noisy[start..].iter_mut().zip(&batch.noise[start..]) {
            *value = level.alpha as f32 * *value + level.sigma as f32 * noise;
        }
    }
}

impl Objective {
    pub fn of(mode: Mode) -> Self {
        match mode.head() {
            None => Self::Denoising,
            Some(Variance::Sn) => Self::SquaredNoise,
            Some(_) => Self::NoiseResidual,
        }
    }

    /// The name of the network's output that the loss is taken on.
    pub fn output(self) -> String {
        match self {
            Self::Denoising => PREDICTION.into(),
            Self::SquaredNoise => head_output(Variance::Sn),
            Self::NoiseResidual => head_output(Variance::Npr),
        }
    }

    /// Turns the values of that output into their errors, given the network's `predictions` for the batch.
    pub fn subtract_targets(self, noising: &Noising, batch: &NoisyBatch, predictions: &[f32], output: &mut [f32]) {
        let image_len = batch.noisy.len() / batch.timesteps.len();
        let prediction_type = noising.schedule.config().prediction_type;
        for (image, &timestep) in batch.timesteps.iter().enumerate() {
            let level = noising.schedule.at(timestep.into());
            let noise_weights = prediction_type.noise_weights(level);
            for at in image * image_len..(image + 1) * image_len {
                let noise = f64::from(batch.noise[at]);
                let estimate = noise_weights.apply(batch.noisy[at], predictions[at]);
                let target = match self {
                    Self::Denoising => prediction_type.target(level, batch.clean[at].into(), noise),
                    Self::SquaredNoise => noise * noise - estimate * estimate,
                    Self::NoiseResidual => (noise - estimate).powi(2),
                };
                output[at] -= target as f32;
            }
        }
    }
}
