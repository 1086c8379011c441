//! The multistep DPM-Solver++ of orders 2 and 3 (Lu et al. 2022), as diffusers runs it.

use super::plan::Term::Clean;
use super::plan::{Step, Sum, Term, each_step};
use crate::process::Level;

/// The exact step from `state` at `s` to `t` if the clean image stayed at evaluation `n`'s.
pub fn constant_clean_step(n: usize, state: impl Into<Sum>, s: Level, t: Level) -> Sum {
    t.sigma / s.sigma * state.into() + (t.alpha - t.sigma / s.rho()) * Clean(n)
}

pub fn steps(levels: &[Level], order: usize) -> Vec<Step> {
    let count = levels.len() - 1;
    each_step(levels, |n, s, t| {
        // The order falls towards the end of a short run, which is otherwise unstable.
        let falling = if count < 15 || t == Level::CLEAN && n + 1 == count { count - n } else { order };
        let h = t.lambda() - s.lambda();
        let ratio = |back: usize| (levels[n - back].lambda() - levels[n - back - 1].lambda()) / h;
        let slope = |back: usize| 1.0 / ratio(back) * (Clean(n - back) - Clean(n - back - 1));
        let first_order = constant_clean_step(n, Term::State(n), s, t);
        let phi = (-h).exp_m1();
        match order.min(n + 1).min(falling) {
            1 => first_order,
            2 => first_order - 0.5 * t.alpha * phi * slope(0),
            _ => {
                let d2 = 1.0 / (ratio(0) + ratio(1)) * (slope(0) - slope(1));
                let d1 = slope(0) + ratio(0) * d2.clone();
                first_order + t.alpha * (phi / h + 1.0) * d1 - t.alpha * ((phi + h) / (h * h) - 0.5) * d2
            }
        }
    })
}
