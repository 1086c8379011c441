//! UniPC of order 2 with B(h) = e^h − 1 (Zhao et al. 2023), as diffusers runs it.

use crate::process::{Level, Rounding, Spacing};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_clean_step, each_step};
use crate::sampler::sum::Sum;
use crate::sampler::sum::Term::{Clean, State};

pub const METHOD: Method = Method::new(Spacing::Trailing, Rounding::Multistep, steps);

/// What a step from `s` to `t` multiplies its differences of x̂₀ by.
fn weight(s: Level, t: Level) -> f64 {
    -t.alpha * (s.lambda() - t.lambda()).exp_m1()
}

/// Where evaluation `n - 1` lies in λ, in units of step `n` and from its start.
fn previous_position(levels: &[Level], n: usize) -> f64 {
    (levels[n - 1].lambda() - levels[n].lambda()) / (levels[n + 1].lambda() - levels[n].lambda())
}

/// The slope of x̂₀ through evaluations `n - 1` and `n`, in the same units.
fn slope(levels: &[Level], n: usize) -> Sum {
    1.0 / previous_position(levels, n) * (Clean(n - 1) - Clean(n))
}

/// State `n`, corrected with the evaluation that was made on it.
fn corrected(levels: &[Level], n: usize) -> Sum {
    let s = levels[n - 1];
    let t = levels[n];
    let newest = Clean(n) - Clean(n - 1);
    if n == 1 {
        return weight(s, t) * 0.5 * newest + State(n);
    }
    let h = s.lambda() - t.lambda();
    let phi = h.exp_m1() / h - 1.0;
    let b1 = phi / h.exp_m1();
    let b2 = 2.0 * (phi / h - 0.5) / h.exp_m1();
    let earlier = (b1 - b2) / (1.0 - previous_position(levels, n - 1));
    // The state already holds the predictor's half of the slope.
    weight(s, t) * ((earlier - 0.5) * slope(levels, n - 1) + (b1 - earlier) * newest) + State(n)
}

fn steps(trajectory: &Trajectory) -> Vec<Step> {
    let levels = trajectory.levels;
    each_step(levels, |n, s, t| {
        if n == 0 {
            return constant_clean_step(n, State(n), s, t);
        }
        let first_order = constant_clean_step(n, corrected(levels, n), s, t);
        if trajectory.is_last(n) { first_order } else { first_order + weight(s, t) * 0.5 * slope(levels, n) }
    })
}
