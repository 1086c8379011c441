//! The multistep DPM-Solver++ of orders 2 and 3 (Lu et al. 2022) and its stochastic form, as diffusers runs them.

use crate::process::{Level, Rounding, Spacing};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_clean_step, each_step};
use crate::sampler::sum::Term::{Clean, Fresh, State};

pub const ORDER_2: Method = Method::new(Spacing::Trailing, Rounding::Multistep, |trajectory| steps(trajectory, 2));
pub const ORDER_3: Method = Method::new(Spacing::Trailing, Rounding::Multistep, |trajectory| steps(trajectory, 3));
pub const SDE: Method = Method::new(Spacing::Trailing, Rounding::Multistep, sde_steps);

/// A run with fewer evaluations is unstable unless its order falls towards the end.
const SHORT_RUN: usize = 15;

/// The order of step `n`, which is limited by the evaluations made so far.
fn order_of_step(trajectory: &Trajectory, highest: usize, n: usize) -> usize {
    let order = highest.min(n + 1);
    // λ is infinite at the clean image, which only a first-order step can reach.
    let must_fall = trajectory.evaluations < SHORT_RUN || trajectory.levels[n + 1] == Level::CLEAN;
    if must_fall { order.min(trajectory.evaluations - n) } else { order }
}

fn steps(trajectory: &Trajectory, highest_order: usize) -> Vec<Step> {
    let levels = trajectory.levels;
    each_step(levels, |n, s, t| {
        let h = t.lambda() - s.lambda();
        let ratio = |back: usize| (levels[n - back].lambda() - levels[n - back - 1].lambda()) / h;
        let slope = |back: usize| 1.0 / ratio(back) * (Clean(n - back) - Clean(n - back - 1));
        let first_order = constant_clean_step(n, State(n), s, t);
        let phi = (-h).exp_m1();
        match order_of_step(trajectory, highest_order, n) {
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

/// SDE-DPM-Solver++(2M). Each step replaces a share of the old noise with fresh noise.
fn sde_steps(trajectory: &Trajectory) -> Vec<Step> {
    let levels = trajectory.levels;
    each_step(levels, |n, s, t| {
        let h = t.lambda() - s.lambda();
        let fresh_share = -(-2.0 * h).exp_m1();
        let clean = match order_of_step(trajectory, 2, n) {
            1 => Clean(n).into(),
            _ => {
                let ratio = (s.lambda() - levels[n - 1].lambda()) / h;
                0.5 / ratio * (Clean(n) - Clean(n - 1)) + Clean(n)
            }
        };
        t.sigma / s.sigma * (-h).exp() * State(n)
            + t.alpha * fresh_share * clean
            + t.sigma * fresh_share.sqrt() * Fresh(n)
    })
}
