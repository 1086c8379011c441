//! For tests: data whose ideal denoiser is known in closed form.

use anyhow::Result;

use super::Denoiser;
use crate::process::{Prediction, Schedule};

pub const MEAN: f64 = 0.3;
pub const DEVIATION: f64 = 0.4;

/// The ideal denoiser when every element is drawn from one Gaussian.
pub struct Gaussian<'a>(pub &'a Schedule);

impl Gaussian<'_> {
    /// The mean and the deviation of the noisy data.
    pub fn marginal(&self, index: f64) -> (f64, f64) {
        let level = self.0.at(index);
        (level.alpha * MEAN, (level.alpha * DEVIATION).hypot(level.sigma))
    }

    /// The variance of the clean data, given the noisy.
    pub fn clean_variance(&self, index: f64) -> f64 {
        (DEVIATION * self.0.at(index).sigma / self.marginal(index).1).powi(2)
    }

    /// The flow keeps each element's distance from the mean, in deviations.
    pub fn flow(&self, x: f32, from: f64, to: f64) -> f64 {
        let ((start_mean, start_deviation), (mean, deviation)) = (self.marginal(from), self.marginal(to));
        mean + deviation * (f64::from(x) - start_mean) / start_deviation
    }
}

impl Denoiser for Gaussian<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        let (level, (mean, deviation)) = (self.0.at(timestep.into()), self.marginal(timestep.into()));
        for (prediction, &x) in predictions.iter_mut().zip(samples) {
            let noise = level.sigma * (f64::from(x) - mean) / deviation.powi(2);
            let clean = (f64::from(x) - level.sigma * noise) / level.alpha;
            *prediction = match self.0.config().prediction_type {
                Prediction::Epsilon => noise,
                Prediction::V => level.alpha * noise - level.sigma * clean,
                Prediction::Sample => clean,
            } as f32;
        }
        Ok(())
    }
}
