//! UniPC of order 2 with B(h) = e^h − 1 (Zhao et al. 2023), as diffusers runs it.

use super::dpm_multistep::constant_clean_step;
use super::plan::Term::{Clean, State};
use super::plan::{Step, Sum, each_step};
use crate::process::Level;

/// What a step from `s` to `t` multiplies its differences of x̂₀ by.
fn weight(s: Level, t: Level) -> f64 {
    -t.alpha * (s.lambda() - t.lambda()).exp_m1()
}

/// Where evaluation `n - 1` lies relative to step `n`, and the slope of x̂₀ through it.
fn history(levels: &[Level], n: usize) -> (f64, Sum) {
    let r = (levels[n - 1].lambda() - levels[n].lambda()) / (levels[n + 1].lambda() - levels[n].lambda());
    (r, 1.0 / r * (Clean(n - 1) - Clean(n)))
}

/// State `n`, corrected with the evaluation that was made on it.
fn corrected(levels: &[Level], n: usize) -> Sum {
    let (s, t) = (levels[n - 1], levels[n]);
    let newest = Clean(n) - Clean(n - 1);
    if n == 1 {
        return weight(s, t) * 0.5 * newest + State(n);
    }
    let (h, (r, slope)) = (s.lambda() - t.lambda(), history(levels, n - 1));
    let phi = h.exp_m1() / h - 1.0;
    let (b1, b2) = (phi / h.exp_m1(), 2.0 * (phi / h - 0.5) / h.exp_m1());
    let earlier = (b1 - b2) / (1.0 - r);
    // The state already holds the predictor's half of the slope.
    weight(s, t) * ((earlier - 0.5) * slope + (b1 - earlier) * newest) + State(n)
}

pub fn steps(levels: &[Level]) -> Vec<Step> {
    each_step(levels, |n, s, t| match n {
        0 => constant_clean_step(n, State(n), s, t),
        _ if n + 2 == levels.len() => constant_clean_step(n, corrected(levels, n), s, t),
        _ => constant_clean_step(n, corrected(levels, n), s, t) + weight(s, t) * 0.5 * history(levels, n).1,
    })
}
