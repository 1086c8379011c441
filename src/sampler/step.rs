//! One step of a sampler, and the first-order steps that most methods build on.

use super::sum::{Sum, Term};
use crate::process::Level;

/// One evaluation of the network, and the state that follows it.
#[derive(Clone, Debug)]
pub struct Step {
    pub level: Level,
    pub next: Sum,
}

/// A step from each level but the last; `next` gets the step's number and its two ends.
pub fn each_step(levels: &[Level], mut next: impl FnMut(usize, Level, Level) -> Sum) -> Vec<Step> {
    levels.windows(2).enumerate().map(|(n, ends)| Step { level: ends[0], next: next(n, ends[0], ends[1]) }).collect()
}

/// The exact step from state `n` at `s` to `t` if the predicted noise stayed at `noise`.
pub fn constant_noise_step(n: usize, s: Level, t: Level, noise: impl Into<Sum>) -> Sum {
    t.alpha / s.alpha * Term::State(n) + t.alpha * (t.rho() - s.rho()) * noise.into()
}

/// The exact step from `state` at `s` to `t` if the clean image stayed at evaluation `n`'s.
pub fn constant_clean_step(n: usize, state: impl Into<Sum>, s: Level, t: Level) -> Sum {
    t.sigma / s.sigma * state.into() + (t.alpha - t.sigma / s.rho()) * Term::Clean(n)
}
