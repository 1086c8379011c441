//! The fitted solver: each state is a learnt mix, band by band, of the start noise, the model's mean
//! image and every earlier x̂₀.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::detail_filter::DetailFilter;
use super::sum::{Sum, Term};
use crate::process::{Bands, Basis, Level, Schedule};

/// A solver as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FittedSolver {
    /// The timesteps to evaluate at.
    pub times: Vec<f64>,
    pub bands: Bands,
    /// The mean image's coefficients in each band. A band that is left empty has none.
    pub mean: Vec<Vec<f32>>,
    /// `[state][band]`: the weights of the start noise, the mean, and each earlier x̂₀.
    pub weights: Vec<Vec<Vec<f32>>>,
    /// What is applied to the finished image.
    #[serde(rename = "calm", default, skip_serializing_if = "Option::is_none")]
    pub detail_filter: Option<DetailFilter>,
}

impl FittedSolver {
    /// All the mean image's coefficients, in the basis's order.
    pub fn mean_coefficients(&self, basis: &Basis) -> Result<Vec<f32>> {
        let mut coefficients = vec![0.0; basis.image_len()];
        for (mean, band) in self.mean.iter().zip(basis.ranges()).filter(|(mean, _)| !mean.is_empty()) {
            ensure!(mean.len() == band.len(), "mean does not fit bands");
            coefficients[band.clone()].copy_from_slice(mean);
        }
        Ok(coefficients)
    }

    /// Where each evaluation is made.
    pub(super) fn levels(&self, schedule: &Schedule) -> Result<Vec<Level>> {
        let last = (schedule.len() - 1) as f64;
        ensure!(self.times.iter().all(|time| (0.0..=last).contains(time)), "times must lie between 0 and {last}");
        Ok(self.times.iter().map(|&time| schedule.at(time)).collect())
    }

    /// `[state][band]`: each evaluation's input, and then the image.
    pub(super) fn states(&self, basis: &Basis) -> Result<Vec<Vec<Sum>>> {
        const FIRST_TERMS: [Term; 2] = [Term::Start, Term::MeanImage];
        let is_complete = |(n, state): (usize, &Vec<Vec<f32>>)| {
            state.len() == basis.ranges().len() && state.iter().all(|weights| weights.len() == FIRST_TERMS.len() + n)
        };
        ensure!(
            self.weights.len() == self.times.len() + 1 && self.weights.iter().enumerate().all(is_complete),
            "weights does not fit times and bands"
        );
        let sum = |weights: &Vec<f32>| {
            let terms = FIRST_TERMS.into_iter().chain((0..).map(Term::Clean));
            Sum(terms.zip(weights.iter().copied().map(f64::from)).collect())
        };
        Ok(self.weights.iter().map(|state| state.iter().map(sum).collect()).collect())
    }
}
