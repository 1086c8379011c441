//! Rewrites a refined solver's weights for the times that it has ended with.
//!
//! During the descent, each x̂₀ is mixed from the state and the output as at the time where it started. The executor
//! mixes them as at the stored time. One x̂₀ is a linear combination of the other and the state, so no state changes.

use nalgebra::{DMatrix, DVector};

use crate::process::{Mix, Schedule};
use crate::sampler::FittedSolver;
use crate::tune::student::LEADING_TERMS;

/// `old_mixes` made the x̂₀ that the solver's weights now refer to.
pub fn rebase(solver: &mut FittedSolver, old_mixes: &[Mix], schedule: &Schedule) {
    let prediction = schedule.config().prediction_type;
    let band_count = solver.weights[0].len();
    let term_count = LEADING_TERMS + old_mixes.len();
    for band in 0..band_count {
        // Column k holds old term k as a combination of the new terms.
        let mut old_terms = DMatrix::<f64>::identity(term_count, term_count);
        for (n, state_weights) in solver.weights.iter_mut().enumerate() {
            let weights = &mut state_weights[band];
            let old_weights = DVector::from_iterator(weights.len(), weights.iter().copied().map(f64::from));
            let state = old_terms.columns(0, weights.len()) * old_weights;
            for (weight, &new_weight) in weights.iter_mut().zip(&state) {
                *weight = new_weight as f32;
            }

            // The last state is the image, which is not evaluated.
            let Some(old) = old_mixes.get(n) else { break };
            let new = prediction.clean_weights(schedule.at(solver.times[n]));
            let of_new_clean = old.of_output / new.of_output;
            let of_state = old.of_state - of_new_clean * new.of_state;
            let term = LEADING_TERMS + n;
            old_terms.set_column(term, &(state * of_state));
            old_terms[(term, term)] = of_new_clean;
        }
    }
}
