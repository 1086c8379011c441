//! DEIS (Zhang and Chen 2023): with v = x/α the ODE is dv/dρ = ε.

use crate::process::{Level, Rounding, Schedule, Spacing};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_noise_step, each_step};
use crate::sampler::sum::Sum;
use crate::sampler::sum::Term::{Noise, State};

/// The paper's tAB.
pub const IN_TIME: Method = Method {
    degree: Some(3),
    ..Method::new(Spacing::Quadratic, Rounding::Ode, |trajectory| adams_bashforth(trajectory, |level| level.index))
};

/// The paper's ρAB.
pub const IN_RHO: Method = Method { steps: |trajectory| adams_bashforth(trajectory, Level::rho), ..IN_TIME };

/// The paper's ρRK.
pub const RUNGE_KUTTA: Method = Method {
    segments: |evaluations| evaluations.is_multiple_of(STAGES).then_some(evaluations / STAGES),
    ..Method::new(Spacing::Quadratic, Rounding::Ode, runge_kutta)
};

/// The evaluations in one Runge–Kutta segment.
const STAGES: usize = 3;

/// Extrapolates ε by a polynomial in `variable` through the latest evaluations.
fn adams_bashforth(trajectory: &Trajectory, variable: fn(Level) -> f64) -> Vec<Step> {
    let levels = trajectory.levels;
    each_step(levels, |n, s, t| {
        let known = n.saturating_sub(trajectory.degree)..=n;
        let lagrange = |j: usize, at: f64| -> f64 {
            let others = known.clone().filter(|&k| k != j).map(|k| variable(levels[k]));
            others.map(|other| (at - other) / (variable(levels[j]) - other)).product()
        };
        let nodes = quadrature(trajectory.schedule, s, t);
        let integral = |j: usize| nodes.iter().map(|node| node.weight * lagrange(j, variable(node.level))).sum::<f64>();
        t.alpha / s.alpha * State(n) + known.clone().map(|j| t.alpha * integral(j) * Noise(j)).sum::<Sum>()
    })
}

struct Node {
    level: Level,
    weight: f64,
}

/// The nodes for an integral over ρ: two Gauss points in each of several pieces of time.
fn quadrature(schedule: &Schedule, s: Level, t: Level) -> Vec<Node> {
    let pieces = ((s.index - t.index) as usize).clamp(4, 256);
    let rho = |piece: usize| schedule.at(s.index + (t.index - s.index) * piece as f64 / pieces as f64).rho();
    let nodes = (0..pieces).flat_map(|piece| {
        let middle = (rho(piece + 1) + rho(piece)) / 2.0;
        let half = (rho(piece + 1) - rho(piece)) / 2.0;
        [-half, half].map(|offset| Node { level: schedule.at_rho(middle + offset / 3f64.sqrt()), weight: half })
    });
    nodes.collect()
}

/// Kutta's third-order method on dv/dρ.
fn runge_kutta(trajectory: &Trajectory) -> Vec<Step> {
    let segments = trajectory.levels.windows(2).enumerate().flat_map(|(segment, ends)| {
        let n = STAGES * segment;
        let s = ends[0];
        let t = ends[1];
        let middle = trajectory.schedule.at_rho((s.rho() + t.rho()) / 2.0);
        let mean = 1.0 / 6.0 * (4.0 * Noise(n + 1) + Noise(n) + Noise(n + 2));
        [
            Step { level: s, next: constant_noise_step(n, s, middle, Noise(n)) },
            Step { level: middle, next: constant_noise_step(n, s, t, 2.0 * Noise(n + 1) - Noise(n)) },
            Step { level: t, next: constant_noise_step(n, s, t, mean) },
        ]
    });
    segments.collect()
}
