//! Euler's method in the noise-to-signal ratio ρ, which k-diffusion calls σ (Karras et al. 2022), and its
//! ancestral form. With v = x/α the ODE is dv/dρ = ε.

use crate::process::{Level, Rounding, Spacing};
use crate::sampler::method::{EtaRange, Method, Trajectory, prior_deviation};
use crate::sampler::step::{Step, each_step};
use crate::sampler::sum::Term::{Fresh, Noise, State};

pub const PLAIN: Method = Method { start_scale, ..Method::new(Spacing::Trailing, Rounding::Euler, steps) };
pub const ANCESTRAL: Method = Method { eta: Some(EtaRange { default: 1.0, largest: 1.0 }), ..PLAIN };

/// diffusers starts v from ρ times the noise, but with `leading` from √(1 + ρ²) times it, as the other samplers do.
fn start_scale(first: Level, spacing: Spacing) -> f64 {
    if spacing == Spacing::Leading { prior_deviation(first) } else { first.sigma }
}

/// With `eta` above 0, each step goes further down than the next level, and adds noise to come back up to it.
fn steps(trajectory: &Trajectory) -> Vec<Step> {
    each_step(trajectory.levels, |n, s, t| {
        let up = trajectory.eta * t.rho() * (1.0 - (t.rho() / s.rho()).powi(2)).sqrt();
        let down = (t.rho().powi(2) - up * up).max(0.0).sqrt();
        t.alpha * (1.0 / s.alpha * State(n) + (down - s.rho()) * Noise(n) + up * Fresh(n))
    })
}
