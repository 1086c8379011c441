//! Euler–Maruyama steps in time on the reverse SDE with noise level κ (Song et al. 2021).
//! κ = 0 is Euler's method on the probability-flow ODE.

use super::plan::Term::{Fresh, Noise, State};
use super::plan::{Step, each_step};
use crate::process::{Level, Schedule};

pub fn steps(schedule: &Schedule, levels: &[Level], kappa: f64) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        // With α² + σ² = 1, the diffusion g² is −2f.
        let f_dt = schedule.drift(s.index) * (t.index - s.index);
        // No later step could remove the noise, so the last one returns its mean.
        let deviation = if n + 2 == levels.len() { 0.0 } else { kappa * (2.0 * f_dt).sqrt() };
        (1.0 + f_dt) * State(n) - (1.0 + kappa * kappa) * f_dt / s.sigma * Noise(n) + deviation * Fresh(n)
    })
}
