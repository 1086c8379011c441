//! For tests: data whose ideal denoiser is known in closed form.

use anyhow::Result;

use super::denoiser::Denoiser;
use crate::process::Schedule;

pub const MEAN: f64 = 0.3;
pub const DEVIATION: f64 = 0.4;

/// The ideal denoiser when every element is drawn from one Gaussian.
pub struct Gaussian<'a>(pub &'a Schedule);

impl Gaussian<'_> {
    pub fn noisy_mean(&self, index: f64) -> f64 {
        self.0.at(index).alpha * MEAN
    }

    pub fn noisy_deviation(&self, index: f64) -> f64 {
        let level = self.0.at(index);
        (level.alpha * DEVIATION).hypot(level.sigma)
    }

    /// The variance of the clean data, given the noisy.
    pub fn clean_variance(&self, index: f64) -> f64 {
        (DEVIATION * self.0.at(index).sigma / self.noisy_deviation(index)).powi(2)
    }

    /// The exact solution of the ODE, which keeps each element's distance from the mean, in deviations.
    pub fn flow(&self, x: f32, from: f64, to: f64) -> f64 {
        let distance = (f64::from(x) - self.noisy_mean(from)) / self.noisy_deviation(from);
        self.noisy_mean(to) + self.noisy_deviation(to) * distance
    }
}

impl Denoiser for Gaussian<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        let level = self.0.at(timestep.into());
        let mean = self.noisy_mean(level.index);
        let variance = self.noisy_deviation(level.index).powi(2);
        for (prediction, &x) in predictions.iter_mut().zip(samples) {
            let noise = level.sigma * (f64::from(x) - mean) / variance;
            let clean = (f64::from(x) - level.sigma * noise) / level.alpha;
            *prediction = self.0.config().prediction_type.target(level, clean, noise) as f32;
        }
        Ok(())
    }
}
