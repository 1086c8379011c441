//! Steps with the best reverse variance (Analytic-DPM, Bao et al. 2022).

use std::f64::consts::FRAC_PI_2;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::method::Trajectory;
use super::step::{Step, each_step};
use super::sum::Term::{Fresh, State};
use crate::process::Level;

/// The noise that a stochastic step adds.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumMessage, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Variance {
    /// The best variance for each timestep, as `tune` has estimated it.
    Analytic,
    /// For each pixel, from a head that `finetune` has trained on the squared noise.
    Sn,
    /// For each pixel, from a head that `finetune` has trained on the squared error of the predicted noise.
    Npr,
}

/// How the deviation of a step's fresh noise depends on the variance of a pixel of the clean image.
#[derive(Clone, Copy, Debug)]
pub struct NoiseScale {
    /// The noise's variance where the clean pixel is certain.
    floor: f64,
    /// What a unit of the clean pixel's variance adds to that.
    slope: f64,
    largest_deviation: f64,
}

impl NoiseScale {
    pub fn deviation(self, clean_variance: f32) -> f32 {
        // No value from −1 to 1 has a variance above 1.
        let variance = self.floor as f32 + self.slope as f32 * clean_variance.clamp(0.0, 1.0);
        variance.sqrt().min(self.largest_deviation as f32)
    }
}

/// DDIM's step, in terms of the state and x̂₀.
struct DdimStep {
    of_state: f64,
    of_clean: f64,
    deviation: f64,
}

impl DdimStep {
    fn new(s: Level, t: Level, eta: f64) -> Self {
        let deviation = eta * t.posterior_deviation(s);
        let of_state = (t.sigma * t.sigma - deviation * deviation).max(0.0).sqrt() / s.sigma;
        Self { of_state, of_clean: t.alpha - of_state * s.alpha, deviation }
    }
}

/// DDIM's mean, plus fresh noise that the executor scales by [`noise_scales`]. The last step returns its mean.
pub fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        let step = DdimStep::new(s, t, trajectory.eta);
        let mean = step.of_state * State(n) + step.of_clean * trajectory.clipped_clean(n);
        if trajectory.is_last(n) { mean } else { mean + Fresh(n) }
    })
}

/// One for each step.
pub fn noise_scales(trajectory: &Trajectory) -> Vec<NoiseScale> {
    // The last step removes only a grey level or two of noise, so the one before it must not add more.
    let removable = (1.0 + trajectory.eta) * 2.0 / 255.0 * FRAC_PI_2.sqrt();
    let scale = |n: usize| {
        let step = DdimStep::new(trajectory.levels[n], trajectory.levels[n + 1], trajectory.eta);
        NoiseScale {
            floor: step.deviation * step.deviation,
            slope: step.of_clean * step.of_clean,
            largest_deviation: if trajectory.is_last(n + 1) { removable } else { f64::INFINITY },
        }
    };
    (0..trajectory.evaluations).map(scale).collect()
}

/// The mean variance of the clean image given a noisy one, at several timesteps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CleanVariances {
    /// In rising order.
    pub times: Vec<f32>,
    pub variances: Vec<f32>,
}

impl CleanVariances {
    pub fn check(&self) -> Result<()> {
        ensure!(self.times.len() >= 2 && self.times.is_sorted_by(|a, b| a < b), "times must rise");
        ensure!(self.variances.len() == self.times.len(), "variances does not fit times");
        Ok(())
    }

    /// Linear between the table's times, and constant beyond them.
    pub fn at(&self, time: f32) -> f32 {
        let above = self.times.partition_point(|&other| other < time).clamp(1, self.times.len() - 1);
        let share = ((time - self.times[above - 1]) / (self.times[above] - self.times[above - 1])).clamp(0.0, 1.0);
        self.variances[above - 1] + share * (self.variances[above] - self.variances[above - 1])
    }
}
