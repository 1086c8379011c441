//! DEIS (Zhang and Chen 2023): with v = x/α the ODE is dv/dρ = ε.

use super::plan::Term::{Noise, State};
use super::plan::{Step, Sum, constant_noise_step, each_step};
use crate::process::{Level, Schedule};

/// Extrapolates ε by a polynomial of `degree` in `variable`: time for tAB, ρ for ρAB.
pub fn adams_bashforth(schedule: &Schedule, levels: &[Level], degree: usize, variable: fn(Level) -> f64) -> Vec<Step> {
    each_step(levels, |n, s, t| {
        let known = n.saturating_sub(degree)..=n;
        let nodes = quadrature(schedule, s, t);
        let integral = |j: usize| {
            let lagrange = |at: f64| -> f64 {
                let others = known.clone().filter(|&k| k != j).map(|k| variable(levels[k]));
                others.map(|other| (at - other) / (variable(levels[j]) - other)).product()
            };
            nodes.iter().map(|&(level, weight)| weight * lagrange(variable(level))).sum::<f64>()
        };
        t.alpha / s.alpha * State(n) + known.clone().map(|j| t.alpha * integral(j) * Noise(j)).sum::<Sum>()
    })
}

/// Nodes and weights for an integral over ρ: two Gauss points in each of several pieces of time.
fn quadrature(schedule: &Schedule, s: Level, t: Level) -> Vec<(Level, f64)> {
    let pieces = ((s.index - t.index) as usize).clamp(4, 256);
    let rho = |piece: usize| schedule.at(s.index + (t.index - s.index) * piece as f64 / pieces as f64).rho();
    let nodes = (0..pieces).flat_map(|piece| {
        let (middle, half) = ((rho(piece + 1) + rho(piece)) / 2.0, (rho(piece + 1) - rho(piece)) / 2.0);
        [-half, half].map(|offset| (schedule.at_rho(middle + offset / 3f64.sqrt()), half))
    });
    nodes.collect()
}

/// Kutta's third-order method on dv/dρ: three evaluations for each segment.
pub fn runge_kutta(schedule: &Schedule, levels: &[Level]) -> Vec<Step> {
    let segments = levels.windows(2).enumerate().flat_map(|(segment, ends)| {
        let (n, s, t) = (3 * segment, ends[0], ends[1]);
        let middle = schedule.at_rho((s.rho() + t.rho()) / 2.0);
        let mean = 1.0 / 6.0 * (4.0 * Noise(n + 1) + Noise(n) + Noise(n + 2));
        [
            Step { level: s, next: constant_noise_step(n, s, middle, Noise(n)) },
            Step { level: middle, next: constant_noise_step(n, s, t, 2.0 * Noise(n + 1) - Noise(n)) },
            Step { level: t, next: constant_noise_step(n, s, t, mean) },
        ]
    });
    segments.collect()
}
