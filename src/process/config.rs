//! How a model was trained, in the field names of diffusers' schedulers.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::prediction::Prediction;

const MOST_TRAINING_STEPS: usize = 100_000;
const MOST_BLUR: f64 = 10_000.0;

/// How the noise added at each training step grows.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumMessage, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "snake_case")]
pub enum BetaSchedule {
    /// β is linear in the step.
    Linear,
    /// √β is linear in the step.
    ScaledLinear,
    /// Nichol and Dhariwal's cosine schedule.
    #[serde(rename = "squaredcos_cap_v2")]
    Cosine,
}

/// The noise that an ancestral step adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VarianceType {
    /// The variance of the posterior.
    #[serde(alias = "fixed_small_log")]
    FixedSmall,
    /// The variance of the forward step.
    #[serde(alias = "fixed_large_log")]
    FixedLarge,
}

/// A model's forward process and the conventions of its checkpoint. The default is DDPM's.
///
/// A scheduler's solver options are left out on purpose: no sampler inherits them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ScheduleConfig {
    /// The number of training steps, T.
    pub num_train_timesteps: usize,
    /// The curve from `beta_start` to `beta_end`.
    pub beta_schedule: BetaSchedule,
    /// β at the first step.
    pub beta_start: f64,
    /// β at the last step.
    pub beta_end: f64,
    /// Every β, in place of the curve.
    pub trained_betas: Option<Vec<f64>>,
    /// Whether α is shifted to end at zero (Lin et al. 2024).
    pub rescale_betas_zero_snr: bool,
    /// What the network predicts.
    pub prediction_type: Prediction,
    /// Whether `ddim`, `ddpm` and `lcm` clip their estimate of the clean image.
    pub clip_sample: bool,
    /// The bound that they clip to.
    pub clip_sample_range: f64,
    /// What `leading` adds to each of its steps.
    pub steps_offset: usize,
    /// Whether `ddim` ends on the clean image, not at step 0.
    pub set_alpha_to_one: bool,
    /// The noise that `ddpm` adds.
    pub variance_type: VarianceType,
    /// The steps of the grid that `lcm` and `tcd` take their times from, as the model was distilled.
    #[serde(skip_serializing_if = "is_usual_grid")]
    pub original_inference_steps: usize,
    /// What `lcm` multiplies a timestep by in its boundary condition.
    #[serde(skip_serializing_if = "is_usual_scaling")]
    pub timestep_scaling: f64,
    /// For blurring diffusion, the blur's final standard deviation in pixels. That process has its
    /// own noise levels, so the betas do not apply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blur: Option<f64>,
}

impl Default for ScheduleConfig {
    fn default() -> Self {
        Self {
            num_train_timesteps: 1000,
            beta_schedule: BetaSchedule::Linear,
            beta_start: 1e-4,
            beta_end: 0.02,
            trained_betas: None,
            rescale_betas_zero_snr: false,
            prediction_type: Prediction::Epsilon,
            clip_sample: true,
            clip_sample_range: 1.0,
            steps_offset: 0,
            set_alpha_to_one: true,
            variance_type: VarianceType::FixedSmall,
            original_inference_steps: 50,
            timestep_scaling: 10.0,
            blur: None,
        }
    }
}

fn is_usual_grid(steps: &usize) -> bool {
    *steps == ScheduleConfig::default().original_inference_steps
}

fn is_usual_scaling(scaling: &f64) -> bool {
    *scaling == ScheduleConfig::default().timestep_scaling
}

impl ScheduleConfig {
    /// Checks every field but the betas, which the curve checks as it computes them.
    pub(super) fn check_ranges(&self) -> Result<()> {
        let steps = self.num_train_timesteps;
        ensure!(
            (2..=MOST_TRAINING_STEPS).contains(&steps),
            "num_train_timesteps is {steps}, but must be from 2 to {MOST_TRAINING_STEPS}"
        );
        ensure!(self.clip_sample_range > 0.0, "clip_sample_range is {}, but must be positive", self.clip_sample_range);
        ensure!(self.original_inference_steps > 0, "original_inference_steps is 0, but must be positive");
        ensure!(self.timestep_scaling > 0.0, "timestep_scaling is {}, but must be positive", self.timestep_scaling);
        if let Some(blur) = self.blur {
            ensure!((0.0..=MOST_BLUR).contains(&blur), "blur is {blur}, but must be from 0 to {MOST_BLUR}");
            ensure!(self.prediction_type == Prediction::Epsilon, "blurring needs a network that predicts epsilon");
        }
        Ok(())
    }

    /// Without the conventions of single samplers: all that training and `tune` depend on.
    pub(crate) fn process(&self) -> Self {
        Self {
            num_train_timesteps: self.num_train_timesteps,
            beta_schedule: self.beta_schedule,
            beta_start: self.beta_start,
            beta_end: self.beta_end,
            trained_betas: self.trained_betas.clone(),
            rescale_betas_zero_snr: self.rescale_betas_zero_snr,
            prediction_type: self.prediction_type,
            blur: self.blur,
            ..Self::default()
        }
    }
}
