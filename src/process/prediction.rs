//! What a network predicts, and how to get the clean image or the noise from it.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::level::Level;

/// What a network's output estimates.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumMessage, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "snake_case")]
pub enum Prediction {
    /// The noise, ε.
    Epsilon,
    /// The velocity, α ε − σ x₀.
    #[serde(rename = "v_prediction")]
    V,
    /// The clean image, x₀.
    Sample,
}

/// A linear combination of a network's input and its output.
#[derive(Clone, Copy, Debug)]
pub struct Mix {
    pub of_state: f64,
    pub of_output: f64,
}

impl Mix {
    pub fn apply(self, state: f32, output: f32) -> f64 {
        self.of_state * f64::from(state) + self.of_output * f64::from(output)
    }
}

impl Prediction {
    /// The mix that gives x̂₀.
    pub(crate) fn clean_weights(self, level: Level) -> Mix {
        let Level { alpha, sigma, .. } = level;
        match self {
            Self::Epsilon => Mix { of_state: 1.0 / alpha, of_output: -sigma / alpha },
            Self::V => Mix { of_state: alpha / level.total_variance(), of_output: -sigma / level.total_variance() },
            Self::Sample => Mix { of_state: 0.0, of_output: 1.0 },
        }
    }

    /// The mix that gives ε.
    pub(crate) fn noise_weights(self, level: Level) -> Mix {
        let Level { alpha, sigma, .. } = level;
        match self {
            Self::Epsilon => Mix { of_state: 0.0, of_output: 1.0 },
            Self::V => Mix { of_state: sigma / level.total_variance(), of_output: alpha / level.total_variance() },
            Self::Sample => Mix { of_state: 1.0 / sigma, of_output: -alpha / sigma },
        }
    }

    /// What the network is trained to return for the input α `clean` + σ `noise`.
    pub(crate) fn target(self, level: Level, clean: f64, noise: f64) -> f64 {
        match self {
            Self::Epsilon => noise,
            Self::V => level.alpha * noise - level.sigma * clean,
            Self::Sample => clean,
        }
    }
}
