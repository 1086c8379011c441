//! A discrete noise schedule, extended to continuous time.

use std::f64::consts::FRAC_PI_2;

use anyhow::{Result, ensure};

use super::{BetaSchedule, Prediction, ScheduleConfig};

/// Below this λ a solver's first step divides by almost nothing (Lu et al. 2022).
const LOWEST_LAMBDA: f64 = -5.1;
const MOST_TRAINING_STEPS: usize = 100_000;
const MOST_BLUR: f64 = 10_000.0;

/// A point of the forward process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    /// The time that the network is told. Index −1 is the clean image.
    pub index: f64,
    pub alpha: f64,
    pub sigma: f64,
}

impl Level {
    pub const CLEAN: Self = Self { index: -1.0, alpha: 1.0, sigma: 0.0 };

    /// The level with this noise-to-signal ratio, at which the network is told `index`.
    pub fn from_rho(index: f64, rho: f64) -> Self {
        Self { index, alpha: 1.0 / rho.hypot(1.0), sigma: rho / rho.hypot(1.0) }
    }

    pub fn lambda(self) -> f64 {
        -self.rho().ln()
    }

    pub fn rho(self) -> f64 {
        self.sigma / self.alpha
    }
}

/// α and σ at any index: ln α is linear between whole ones.
#[derive(Clone, Debug)]
pub struct Schedule {
    config: ScheduleConfig,
    /// ln α from index −1 on.
    log_alphas: Vec<f64>,
}

impl Schedule {
    pub fn new(config: ScheduleConfig) -> Result<Self> {
        let steps = config.num_train_timesteps;
        ensure!(
            (2..=MOST_TRAINING_STEPS).contains(&steps),
            "num_train_timesteps is {steps}, but must be from 2 to {MOST_TRAINING_STEPS}"
        );
        ensure!(
            config.clip_sample_range > 0.0,
            "clip_sample_range is {}, but must be positive",
            config.clip_sample_range
        );
        ensure!(config.original_inference_steps > 0, "original_inference_steps is 0, but must be positive");
        ensure!(config.timestep_scaling > 0.0, "timestep_scaling is {}, but must be positive", config.timestep_scaling);
        if let Some(blur) = config.blur {
            ensure!((0.0..=MOST_BLUR).contains(&blur), "blur is {blur}, but must be from 0 to {MOST_BLUR}");
            ensure!(config.prediction_type == Prediction::Epsilon, "blurring needs a network that predicts epsilon");
            let log_alphas = (0..steps).map(|index| super::blur::log_alpha(index as f64 / (steps - 1) as f64));
            return Ok(Self { config, log_alphas: [0.0].into_iter().chain(log_alphas).collect() });
        }
        let betas = betas(&config);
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
            let (first, last) = (log_alphas[1].exp(), log_alphas[steps].exp());
            for log_alpha in &mut log_alphas[1..] {
                // The floor keeps λ finite at the last step, where α is now zero.
                *log_alpha = ((log_alpha.exp() - last) * first / (first - last)).max(1e-9).ln();
            }
        }
        Ok(Self { config, log_alphas })
    }

    pub fn config(&self) -> &ScheduleConfig {
        &self.config
    }

    /// The number of training steps, T.
    pub fn len(&self) -> usize {
        self.config.num_train_timesteps
    }

    /// The noisiest whole index that a solver can start from.
    pub fn top(&self) -> usize {
        (self.at_lambda(LOWEST_LAMBDA).index.floor() as usize).clamp(1, self.len() - 1)
    }

    /// The index below `index`, and how ln α changes from it to the next.
    fn interval(&self, index: f64) -> (usize, f64) {
        let below = (index.ceil() as usize).min(self.len() - 1);
        (below, self.log_alphas[below + 1] - self.log_alphas[below])
    }

    /// d ln α / d index, on the clean side of `index`.
    pub fn drift(&self, index: f64) -> f64 {
        self.interval(index).1
    }

    pub fn at(&self, index: f64) -> Level {
        let (below, slope) = self.interval(index);
        let log_alpha = self.log_alphas[below] + (index + 1.0 - below as f64) * slope;
        Level { index, alpha: log_alpha.exp(), sigma: (-(2.0 * log_alpha).exp_m1()).abs().sqrt() }
    }

    pub fn at_rho(&self, rho: f64) -> Level {
        let log_alpha = -0.5 * (rho * rho).ln_1p();
        let above = self.log_alphas.partition_point(|&other| other > log_alpha).clamp(1, self.len());
        let (start, end) = (self.log_alphas[above - 1], self.log_alphas[above]);
        self.at(above as f64 - 2.0 + ((log_alpha - start) / (end - start)).min(1.0))
    }

    pub fn at_lambda(&self, lambda: f64) -> Level {
        self.at_rho((-lambda).exp())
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
