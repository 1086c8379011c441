//! The single-step DPM-Solver of orders 2 and 3 (Lu et al. 2022).

use super::plan::Term::Noise;
use super::plan::{Step, constant_noise_step};
use crate::process::{Level, Schedule};

/// The order of each segment, so that they add up to `evaluations`.
pub fn orders(order: usize, evaluations: usize) -> Vec<usize> {
    let mut orders = vec![order; evaluations / order];
    match evaluations % order {
        0 if order == 3 => _ = orders.splice(orders.len() - 1.., [2, 1]),
        0 => {}
        rest => orders.push(rest),
    }
    orders
}

pub fn steps(schedule: &Schedule, levels: &[Level], orders: &[usize]) -> Vec<Step> {
    let mut steps = Vec::new();
    for (ends, &order) in levels.windows(2).zip(orders) {
        let (n, s, t) = (steps.len(), ends[0], ends[1]);
        let h = t.lambda() - s.lambda();
        let part_way = |r: f64| schedule.at_lambda(s.lambda() + r * h);
        let first_order = |to: Level| constant_noise_step(n, s, to, Noise(n));
        let difference = |stage: usize| Noise(n + stage) - Noise(n);
        let phi = |h: f64| h.exp_m1() / h - 1.0;
        let mut push = |level, next| steps.push(Step { level, next });
        match order {
            1 => push(s, first_order(t)),
            2 => {
                let s1 = part_way(0.5);
                push(s, first_order(s1));
                push(s1, first_order(t) - t.sigma * h.exp_m1() * difference(1));
            }
            _ => {
                let (r1, r2) = (1.0 / 3.0, 2.0 / 3.0);
                let (s1, s2) = (part_way(r1), part_way(r2));
                push(s, first_order(s1));
                push(s1, first_order(s2) - s2.sigma * r2 / r1 * phi(r2 * h) * difference(1));
                push(s2, first_order(t) - t.sigma / r2 * phi(h) * difference(2));
            }
        }
    }
    steps
}
