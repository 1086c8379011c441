//! The fitted solver: each state is a learnt mix, band by band, of the start noise, the model's mean
//! image and every earlier x̂₀.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::calm::Calm;
use super::plan::{Plan, Sum, Term};
use crate::process::{Bands, Basis, Schedule};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FittedSolver {
    /// The timesteps to evaluate at.
    pub times: Vec<f64>,
    pub bands: Bands,
    /// The mean image's coefficients in each band. A band that is left empty has none.
    pub mean: Vec<Vec<f32>>,
    /// `[state][band]`: the weights of the start noise, the mean, and each earlier x̂₀.
    pub weights: Vec<Vec<Vec<f32>>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calm: Option<Calm>,
}

impl FittedSolver {
    pub fn plan(&self, schedule: &Schedule, shape: [usize; 3]) -> Result<Plan> {
        let basis = Basis::new(shape, &self.bands)?;
        let (bands, last) = (basis.ranges(), (schedule.len() - 1) as f64);
        ensure!(self.times.iter().all(|time| (0.0..=last).contains(time)), "times must lie between 0 and {last}");
        let is_whole = |(n, state): (usize, &Vec<Vec<f32>>)| {
            state.len() == bands.len() && state.iter().all(|weights| weights.len() == n + 2)
        };
        ensure!(
            self.weights.len() == self.times.len() + 1 && self.weights.iter().enumerate().all(is_whole),
            "weights does not fit times and bands"
        );
        let mut given = vec![0.0; shape.iter().product()];
        for (mean, band) in self.mean.iter().zip(bands).filter(|(mean, _)| !mean.is_empty()) {
            ensure!(mean.len() == band.len(), "mean does not fit bands");
            given[band.clone()].copy_from_slice(mean);
        }
        let sum = |weights: &Vec<f32>| {
            let terms = [Term::Start, Term::Given].into_iter().chain((0..).map(Term::Clean));
            Sum(terms.zip(weights.iter().copied().map(f64::from)).collect())
        };
        Ok(Plan {
            levels: self.times.iter().map(|&time| schedule.at(time)).collect(),
            states: self.weights.iter().map(|state| state.iter().map(sum).collect()).collect(),
            basis: Some(basis),
            calm: self.calm.map(|calm| (calm, shape)),
            given,
            ..Plan::new(schedule, Vec::new())
        })
    }
}
