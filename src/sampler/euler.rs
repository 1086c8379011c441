//! Euler's method in the noise-to-signal ratio ρ, which k-diffusion calls σ (Karras et al. 2022), and its
//! ancestral form. With v = x/α the ODE is dv/dρ = ε.

use super::plan::Term::{Fresh, Noise, State};
use super::plan::{Step, each_step};
use crate::process::Level;

/// With `eta` above 0, each step goes further down than the next level, and adds noise to come back up to it.
pub fn steps(levels: &[Level], eta: f64) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        let up = eta * t.rho() * (1.0 - (t.rho() / s.rho()).powi(2)).sqrt();
        let down = (t.rho().powi(2) - up * up).max(0.0).sqrt();
        t.alpha * (1.0 / s.alpha * State(n) + (down - s.rho()) * Noise(n) + up * Fresh(n))
    })
}
