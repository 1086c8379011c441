//! DDIM (Song et al. 2021).

use super::plan::Term::{Fresh, Noise};
use super::plan::{Step, Term, each_step};
use crate::process::Level;

/// The standard deviation of DDPM's posterior, which is DDIM's at η = 1.
pub fn posterior_deviation(s: Level, t: Level) -> f64 {
    t.sigma / s.sigma * (1.0 - (s.alpha / t.alpha).powi(2)).sqrt()
}

/// `clean` is [`Term::Clean`] or [`Term::Clipped`].
pub fn steps(levels: &[Level], eta: f64, clean: fn(usize) -> Term) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        let r = eta * posterior_deviation(s, t);
        t.alpha * clean(n) + (t.sigma * t.sigma - r * r).max(0.0).sqrt() * Noise(n) + r * Fresh(n)
    })
}
