//! The coordinates in which a solver's weights are optimised.
//!
//! Successive x̂₀ are almost collinear, so steps in the weights themselves would make almost no progress. A step along
//! each of these coordinates moves a state in an independent direction, by an equal share of the state's error.

use anyhow::Result;
use nalgebra::{DMatrix, DVector};

use super::unrolled::{ByStateAndBand, UnrolledSolver, squared_error};
use crate::tune::inner_products::gram;

/// Keeps the Cholesky factorisation of almost collinear terms stable.
const RIDGE: f64 = 1e-7;
/// The energy that stands in for that of a term which is zero throughout a band, so that its weight stays as it is.
const FROZEN_ENERGY: f64 = 1e30;

pub struct Preconditioner {
    /// For each state and band in turn. Each column is the change of the weights for a unit of one coordinate.
    directions: Vec<DMatrix<f64>>,
}

impl Preconditioner {
    /// Takes its statistics from a run of the solver on these trajectories.
    pub fn measure(unrolled: &mut UnrolledSolver, trajectories: &[usize]) -> Result<Self> {
        let mut grams = unrolled.by_state_and_band(|term_count| DMatrix::zeros(term_count + 1, term_count + 1));
        for pass in trajectories.chunks(unrolled.pass_size()) {
            add_grams(unrolled, pass, &mut grams)?;
        }
        Ok(Self { directions: grams.iter().flatten().map(whitened_directions).collect() })
    }

    /// The gradient with respect to each coordinate, from that with respect to the weights.
    pub fn coordinate_gradient(&self, weight_gradients: &ByStateAndBand<DVector<f64>>) -> Vec<f64> {
        let pairs = self.directions.iter().zip(weight_gradients.iter().flatten());
        pairs.flat_map(|(directions, gradient)| Vec::from(directions.tr_mul(gradient).data)).collect()
    }

    /// Moves the weights against `updates`, which holds a value for each coordinate.
    pub fn descend(&self, weights: &mut ByStateAndBand<Vec<f32>>, updates: &[f64], learning_rate: f64) {
        let mut updates = updates.iter().copied();
        for (weights, directions) in weights.iter_mut().flatten().zip(&self.directions) {
            let changes = directions * DVector::from_iterator(weights.len(), updates.by_ref().take(weights.len()));
            for (weight, change) in weights.iter_mut().zip(&changes) {
                *weight -= (learning_rate * change) as f32;
            }
        }
    }
}

/// Adds, for each state and band, the Gram matrix of its terms and of its error against the teacher's nearest state.
fn add_grams(
    unrolled: &mut UnrolledSolver,
    trajectories: &[usize],
    grams: &mut ByStateAndBand<DMatrix<f64>>,
) -> Result<()> {
    let teacher = unrolled.teacher;
    let rollout = unrolled.forward(trajectories)?;
    let mut positions: Vec<usize> = unrolled.solver.times.iter().map(|&time| teacher.nearest_position(time)).collect();
    positions.push(teacher.end());

    let mut errors: Vec<Vec<f32>> = Vec::new();
    for (position, state) in positions.into_iter().zip(&rollout.states) {
        let targets = unrolled.teacher_coefficients(trajectories, position);
        errors.push(targets.iter().zip(state).map(|(target, value)| target - value).collect());
    }
    // As in the loss, a trajectory is weighted by the inverse of its image's error.
    let image_errors = errors[unrolled.steps()].chunks(teacher.image_len());
    let importances: Vec<f64> = image_errors.map(|error| 1.0 / squared_error(error)).collect();

    for (n, (state_grams, error)) in grams.iter_mut().zip(&errors).enumerate() {
        for (band, sum) in state_grams.iter_mut().enumerate() {
            for (range, &importance) in unrolled.band_ranges(band, error.len()).zip(&importances) {
                *sum += gram(rollout.terms_of_state(n), error, range) * importance;
            }
        }
    }
    Ok(())
}

/// Combinations of the terms that are orthogonal, and whose energies add up to that of the error.
fn whitened_directions(gram: &DMatrix<f64>) -> DMatrix<f64> {
    let term_count = gram.nrows() - 1;
    let error_energy = gram[(term_count, term_count)];
    let mut term_gram = gram.view((0, 0), (term_count, term_count)).into_owned();
    let regularised = |energy: f64| if energy > 0.0 { energy * (1.0 + RIDGE) } else { FROZEN_ENERGY };
    term_gram.set_diagonal(&term_gram.diagonal().map(regularised));
    let whitening = term_gram.cholesky().and_then(|factors| factors.l().transpose().try_inverse());
    whitening.unwrap_or_else(|| DMatrix::zeros(term_count, term_count)) * (error_energy / term_count as f64).sqrt()
}
