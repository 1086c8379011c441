//! A sampler as data: when to evaluate the network, and how to combine what it has returned.

use super::analytic::NoiseScale;
use super::blurring::Blurring;
use super::detail_filter::DetailFilter;
use super::sum::Sum;
use crate::process::{Basis, Level, Prediction, Schedule};

/// A whole trajectory. It is the same for every seed, prompt and init latent.
#[derive(Clone, Debug)]
pub struct Plan {
    levels: Vec<Level>,
    states: Vec<Vec<Sum>>,
    kind: PlanKind,
    prediction: Prediction,
    clip_bound: f64,
}

/// What a plan's terms are held in, and what it needs besides its sums.
#[derive(Clone, Debug)]
pub(super) enum PlanKind {
    /// Pixels, as one band.
    Stock,
    /// Pixels, with a scale for each step's fresh noise that depends on the network's variances.
    EstimatedVariance(Vec<NoiseScale>),
    /// DCT coefficients. These weights replace those of every state but the first.
    Blurring(Box<Blurring>),
    /// Coefficients in bands.
    Fitted(Box<FittedParts>),
}

#[derive(Clone, Debug)]
pub(super) struct FittedParts {
    pub basis: Basis,
    /// The coefficients of the mean image.
    pub mean: Vec<f32>,
    pub detail_filter: Option<DetailFilter>,
    pub shape: [usize; 3],
}

impl Plan {
    pub(super) fn new(schedule: &Schedule, levels: Vec<Level>, states: Vec<Vec<Sum>>, kind: PlanKind) -> Self {
        debug_assert_eq!(states.len(), levels.len() + 1);
        let config = schedule.config();
        Self { levels, states, kind, prediction: config.prediction_type, clip_bound: config.clip_sample_range }
    }

    /// Where each evaluation is made.
    pub fn levels(&self) -> &[Level] {
        &self.levels
    }

    pub fn prediction(&self) -> Prediction {
        self.prediction
    }

    /// `[state][band]`: each evaluation's input, and then the image.
    pub(super) fn states(&self) -> &[Vec<Sum>] {
        &self.states
    }

    pub(super) fn kind(&self) -> &PlanKind {
        &self.kind
    }

    /// The bound of a clipped x̂₀.
    pub(super) fn clip_bound(&self) -> f64 {
        self.clip_bound
    }

    /// What its terms are coefficients in, or `None` if they are pixels.
    pub(super) fn basis(&self) -> Option<&Basis> {
        match &self.kind {
            PlanKind::Stock | PlanKind::EstimatedVariance(_) => None,
            PlanKind::Blurring(blurring) => Some(&blurring.blur.basis),
            PlanKind::Fitted(fitted) => Some(&fitted.basis),
        }
    }
}
