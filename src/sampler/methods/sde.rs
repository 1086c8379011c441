//! Euler–Maruyama steps in time on the reverse SDE with noise level κ (Song et al. 2021).
//! κ = 0 is Euler's method on the probability-flow ODE.

use crate::process::{Rounding, Spacing};
use crate::sampler::method::{EtaRange, Method, Trajectory};
use crate::sampler::step::{Step, each_step};
use crate::sampler::sum::Term::{Fresh, Noise, State};

pub const METHOD: Method = Method {
    eta: Some(EtaRange { default: 1.0, largest: 100.0 }),
    ..Method::new(Spacing::Uniform, Rounding::Ode, steps)
};

/// dx = (f x + (1 + κ²) g² ε / 2σ) dt + κ g dw, with dt below 0.
fn steps(trajectory: &Trajectory) -> Vec<Step> {
    let kappa = trajectory.eta;
    each_step(trajectory.levels, |n, s, t| {
        let dt = t.index - s.index;
        let f_dt = trajectory.schedule.drift(s.index) * dt;
        let g2_dt = trajectory.schedule.diffusion_squared(s.index) * dt;
        let mean = (1.0 + f_dt) * State(n) + (1.0 + kappa * kappa) * g2_dt / (2.0 * s.sigma) * Noise(n);
        // No later step could remove the noise, so the last one returns its mean.
        if trajectory.is_last(n) { mean } else { mean + kappa * (-g2_dt).sqrt() * Fresh(n) }
    })
}
