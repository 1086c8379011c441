//! A model's noise levels, with the conventions of its checkpoint.

use std::sync::Arc;

use anyhow::Result;

use super::config::ScheduleConfig;
use super::curve::Curve;
use super::level::Level;
use super::variance_preserving::VariancePreserving;

/// Below this λ a solver's first step divides by almost nothing (Lu et al. 2022).
const LOWEST_LAMBDA: f64 = -5.1;

/// α and σ at any index, whole or not.
#[derive(Clone, Debug)]
pub struct Schedule {
    config: ScheduleConfig,
    curve: Arc<dyn Curve>,
}

impl Schedule {
    pub fn new(config: ScheduleConfig) -> Result<Self> {
        config.check_ranges()?;
        let curve = match config.blur {
            Some(_) => VariancePreserving::for_blurring(config.num_train_timesteps),
            None => VariancePreserving::from_betas(&config)?,
        };
        Ok(Self::with_curve(config, curve))
    }

    pub(super) fn with_curve(config: ScheduleConfig, curve: impl Curve + 'static) -> Self {
        Self { config, curve: Arc::new(curve) }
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

    /// The forward SDE's f, for a unit of the index.
    pub fn drift(&self, index: f64) -> f64 {
        self.curve.drift(index)
    }

    /// The forward SDE's g², for a unit of the index.
    pub fn diffusion_squared(&self, index: f64) -> f64 {
        self.curve.diffusion_squared(index)
    }

    pub fn at(&self, index: f64) -> Level {
        self.curve.at(index)
    }

    pub fn at_rho(&self, rho: f64) -> Level {
        self.at(self.curve.index_of_rho(rho))
    }

    pub fn at_lambda(&self, lambda: f64) -> Level {
        self.at_rho((-lambda).exp())
    }
}
