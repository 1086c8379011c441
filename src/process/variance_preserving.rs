//! The curve on which α² + σ² = 1: DDPM's discrete schedule, extended to continuous time.

use std::f64::consts::FRAC_PI_2;

use anyhow::{Result, ensure};

use super::config::{BetaSchedule, ScheduleConfig};
use super::curve::Curve;
use super::level::Level;

/// Keeps λ finite at the last step of a schedule that is rescaled to end at α = 0.
const LOWEST_ALPHA: f64 = 1e-9;

/// ln α is linear between whole indices.
#[derive(Debug)]
pub struct VariancePreserving {
    /// ln α at each whole index from −1 on.
    log_alphas: Vec<f64>,
}

impl VariancePreserving {
    pub fn from_betas(config: &ScheduleConfig) -> Result<Self> {
        let steps = config.num_train_timesteps;
        let betas = betas(config);
        ensure!(betas.len() == steps, "trained_betas has {} values, but num_train_timesteps is {steps}", betas.len());
        let mut log_alphas = vec![0.0];
        for (step, beta) in betas.into_iter().enumerate() {
            ensure!(
                beta > 0.0 && beta < 1.0,
                "beta is {beta} at step {step}; beta_start, beta_end and trained_betas must lie between 0 and 1"
            );
            log_alphas.push(log_alphas[step] + 0.5 * (-beta).ln_1p());
        }
        if config.rescale_betas_zero_snr {
            rescale_to_zero_snr(&mut log_alphas[1..]);
        }
        Ok(Self { log_alphas })
    }

    /// The cosine schedule of blurring diffusion, on which the log of the signal-to-noise ratio falls from 10 to −10.
    pub fn for_blurring(steps: usize) -> Self {
        let first_angle = (-5f64).exp().atan();
        let last_angle = 5f64.exp().atan();
        let times = (0..steps).map(|index| index as f64 / (steps - 1) as f64);
        let log_alphas = times.map(|time| (first_angle + (last_angle - first_angle) * time).cos().ln());
        Self { log_alphas: [0.0].into_iter().chain(log_alphas).collect() }
    }

    fn steps(&self) -> usize {
        self.log_alphas.len() - 1
    }

    /// The entry of `log_alphas` at the clean end of the interval that holds `index`.
    fn entry_below(&self, index: f64) -> usize {
        (index.ceil() as usize).min(self.steps() - 1)
    }
}

impl Curve for VariancePreserving {
    fn at(&self, index: f64) -> Level {
        let below = self.entry_below(index);
        let log_alpha = self.log_alphas[below] + (index + 1.0 - below as f64) * self.drift(index);
        Level { index, alpha: log_alpha.exp(), sigma: (-(2.0 * log_alpha).exp_m1()).abs().sqrt() }
    }

    fn index_of_rho(&self, rho: f64) -> f64 {
        let log_alpha = -0.5 * (rho * rho).ln_1p();
        let above = self.log_alphas.partition_point(|&other| other > log_alpha).clamp(1, self.steps());
        let start = self.log_alphas[above - 1];
        let end = self.log_alphas[above];
        above as f64 - 2.0 + ((log_alpha - start) / (end - start)).min(1.0)
    }

    fn drift(&self, index: f64) -> f64 {
        let below = self.entry_below(index);
        self.log_alphas[below + 1] - self.log_alphas[below]
    }

    fn diffusion_squared(&self, index: f64) -> f64 {
        -2.0 * self.drift(index)
    }
}

fn betas(config: &ScheduleConfig) -> Vec<f64> {
    if let Some(betas) = &config.trained_betas {
        return betas.clone();
    }
    let steps = config.num_train_timesteps as f64;
    let between = |start: f64, end: f64, step: f64| start + (end - start) * step / (steps - 1.0);
    let cosine = |step: f64| ((step / steps + 0.008) / 1.008 * FRAC_PI_2).cos().powi(2);
    let beta = |step: f64| match config.beta_schedule {
        BetaSchedule::Linear => between(config.beta_start, config.beta_end, step),
        BetaSchedule::ScaledLinear => between(config.beta_start.sqrt(), config.beta_end.sqrt(), step).powi(2),
        BetaSchedule::Cosine => (1.0 - cosine(step + 1.0) / cosine(step)).min(0.999),
    };
    (0..config.num_train_timesteps).map(|step| beta(step as f64)).collect()
}

/// Shifts and scales α so that its first value stays and its last is zero (Lin et al. 2024).
fn rescale_to_zero_snr(log_alphas: &mut [f64]) {
    let first = log_alphas[0].exp();
    let last = log_alphas[log_alphas.len() - 1].exp();
    for log_alpha in log_alphas {
        *log_alpha = ((log_alpha.exp() - last) * first / (first - last)).max(LOWEST_ALPHA).ln();
    }
}
