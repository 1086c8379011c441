//! The single-step DPM-Solver of orders 2 and 3 (Lu et al. 2022).

use crate::process::{Level, Rounding, Schedule, Spacing};
use crate::sampler::method::{Method, Trajectory};
use crate::sampler::step::{Step, constant_noise_step};
use crate::sampler::sum::Term::Noise;

pub const ORDER_2: Method = of_order::<2>();
pub const ORDER_3: Method = of_order::<3>();

const fn of_order<const ORDER: usize>() -> Method {
    Method {
        segments: |evaluations| Some(orders(ORDER, evaluations).len()),
        ..Method::new(Spacing::Logsnr, Rounding::Ode, |trajectory| steps(trajectory, ORDER))
    }
}

/// The order of each segment, so that they add up to `evaluations`.
fn orders(order: usize, evaluations: usize) -> Vec<usize> {
    let mut orders = vec![order; evaluations / order];
    let rest = evaluations % order;
    if rest > 0 {
        orders.push(rest);
    } else if order == 3 {
        // As in the paper, a third-order run always ends with a lower order.
        orders.pop();
        orders.extend([2, 1]);
    }
    orders
}

fn steps(trajectory: &Trajectory, order: usize) -> Vec<Step> {
    let mut steps = Vec::new();
    for (ends, order) in trajectory.levels.windows(2).zip(orders(order, trajectory.evaluations)) {
        steps.extend(segment(trajectory.schedule, steps.len(), ends[0], ends[1], order));
    }
    steps
}

/// The `order` steps from state `n` at `s` to `t`.
fn segment(schedule: &Schedule, n: usize, s: Level, t: Level, order: usize) -> Vec<Step> {
    let h = t.lambda() - s.lambda();
    let part_way = |r: f64| schedule.at_lambda(s.lambda() + r * h);
    let first_order = |to: Level| constant_noise_step(n, s, to, Noise(n));
    let difference = |stage: usize| Noise(n + stage) - Noise(n);
    let phi = |h: f64| h.exp_m1() / h - 1.0;
    match order {
        1 => vec![Step { level: s, next: first_order(t) }],
        2 => {
            let s1 = part_way(0.5);
            vec![
                Step { level: s, next: first_order(s1) },
                Step { level: s1, next: first_order(t) - t.sigma * h.exp_m1() * difference(1) },
            ]
        }
        _ => {
            let r1 = 1.0 / 3.0;
            let r2 = 2.0 / 3.0;
            let s1 = part_way(r1);
            let s2 = part_way(r2);
            vec![
                Step { level: s, next: first_order(s1) },
                Step { level: s1, next: first_order(s2) - s2.sigma * r2 / r1 * phi(r2 * h) * difference(1) },
                Step { level: s2, next: first_order(t) - t.sigma / r2 * phi(h) * difference(2) },
            ]
        }
    }
}
