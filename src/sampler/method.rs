//! What a stock sampler says of itself, and what it is given to make its steps from.

use super::step::Step;
use super::sum::Term;
use crate::process::{Level, Rounding, Schedule, Spacing};

/// All that is particular to one stock sampler.
pub struct Method {
    /// The default spacing.
    pub spacing: Spacing,
    pub rounding: Rounding,
    /// `None` if it takes no eta.
    pub eta: Option<EtaRange>,
    /// The highest degree, which is also the default. `None` if it takes no degree.
    pub degree: Option<usize>,
    /// Whether an estimated variance can replace its own noise.
    pub takes_variance: bool,
    /// The number of segments that makes this many evaluations, if any does.
    pub segments: fn(evaluations: usize) -> Option<usize>,
    /// What the seed's noise is multiplied by, when there is no init latent.
    pub start_scale: fn(first: Level, Spacing) -> f64,
    pub end: End,
    /// One step for each evaluation.
    pub steps: fn(&Trajectory) -> Vec<Step>,
}

/// Eta goes from 0 to `largest`.
#[derive(Clone, Copy)]
pub struct EtaRange {
    pub default: f64,
    pub largest: f64,
}

/// Where the last step goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    /// To the end of the grid.
    Grid,
    /// To the clean image, on any grid.
    Clean,
    /// To the end of the grid, or to step 0 if the checkpoint has `set_alpha_to_one` off.
    AsCheckpoint,
}

impl Method {
    /// A sampler with no options, which evaluates once in each segment of its grid.
    pub const fn new(spacing: Spacing, rounding: Rounding, steps: fn(&Trajectory) -> Vec<Step>) -> Self {
        Self {
            spacing,
            rounding,
            eta: None,
            degree: None,
            takes_variance: false,
            segments: Some,
            start_scale: |first, _| prior_deviation(first),
            end: End::Grid,
            steps,
        }
    }

    /// The ends of its segments over the first `span` training steps, or `None` if it cannot make exactly this many
    /// evaluations.
    pub fn levels(&self, schedule: &Schedule, spacing: Spacing, span: usize, evaluations: usize) -> Option<Vec<Level>> {
        let segments = (self.segments)(evaluations)?;
        let mut levels = spacing.levels(schedule, span, segments, self.rounding);
        if self.end == End::Clean {
            levels[segments] = Level::CLEAN;
        }
        if !levels.is_sorted_by(|noisier, cleaner| noisier.index > cleaner.index) {
            return None;
        }
        let ends_at_step_0 = self.end == End::AsCheckpoint && !schedule.config().set_alpha_to_one;
        // Only `leading` may end with a step from 0 to 0, as it does in diffusers.
        if ends_at_step_0 && (spacing == Spacing::Leading || levels[segments - 1].index > 0.0) {
            levels[segments] = schedule.at(0.0);
        }
        Some(levels)
    }
}

/// The deviation of a first state that is pure noise: that of noised data whose own variance is 1.
pub fn prior_deviation(first: Level) -> f64 {
    first.total_variance().sqrt()
}

/// The levels that a sampler passes through, and its options.
pub struct Trajectory<'a> {
    pub schedule: &'a Schedule,
    /// The ends of the segments, noisiest first.
    pub levels: &'a [Level],
    pub evaluations: usize,
    /// 0 for a sampler that takes none.
    pub eta: f64,
    /// 0 for a sampler that takes none.
    pub degree: usize,
}

impl Trajectory<'_> {
    /// Evaluation `n`'s x̂₀, clipped if the checkpoint says so.
    pub fn clipped_clean(&self, n: usize) -> Term {
        if self.schedule.config().clip_sample { Term::Clipped(n) } else { Term::Clean(n) }
    }

    pub fn is_last(&self, n: usize) -> bool {
        n + 1 == self.evaluations
    }
}
