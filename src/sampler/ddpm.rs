//! Ancestral sampling (Ho et al. 2020).

use super::ddim::posterior_deviation;
use super::plan::Term::{Fresh, State};
use super::plan::{Step, Term, each_step};
use crate::process::{Level, VarianceType};

/// `clean` is [`Term::Clean`] or [`Term::Clipped`].
pub fn steps(levels: &[Level], variance: VarianceType, clean: fn(usize) -> Term) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        let kept = s.alpha / t.alpha;
        let beta = 1.0 - kept * kept;
        let mean = s.sigma.powi(-2) * (t.alpha * beta * clean(n) + kept * t.sigma * t.sigma * State(n));
        let deviation = match variance {
            // No later step could remove the noise, so the last one returns its mean.
            _ if n + 2 == levels.len() => 0.0,
            VarianceType::FixedSmall => posterior_deviation(s, t),
            VarianceType::FixedLarge => beta.sqrt(),
        };
        mean + deviation * Fresh(n)
    })
}
