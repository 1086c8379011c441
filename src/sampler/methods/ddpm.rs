//! Ancestral sampling (Ho et al. 2020).

use crate::process::{Rounding, Spacing, VarianceType};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, each_step};
use crate::sampler::sum::Term::{Fresh, State};

pub const METHOD: Method =
    Method { takes_variance: true, ..Method::new(Spacing::Trailing, Rounding::Ancestral, steps) };

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        let beta = t.transition_variance(s);
        let of_state = s.alpha / t.alpha * t.sigma * t.sigma;
        let mean = s.sigma.powi(-2) * (t.alpha * beta * trajectory.clipped_clean(n) + of_state * State(n));
        // No later step could remove the noise, so the last one returns its mean.
        if trajectory.is_last(n) {
            return mean;
        }
        let deviation = match trajectory.schedule.config().variance_type {
            VarianceType::FixedSmall => t.posterior_deviation(s),
            // The reverse variance for standard Gaussian data. It is β on a variance-preserving curve.
            VarianceType::FixedLarge => (beta * t.total_variance() / s.total_variance()).sqrt(),
        };
        mean + deviation * Fresh(n)
    })
}
