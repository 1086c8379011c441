//! For tests: curves on which α² + σ² is far from 1.

use super::config::ScheduleConfig;
use super::curve::Curve;
use super::level::Level;
use super::prediction::Prediction;
use super::schedule::Schedule;

const LAST_INDEX: f64 = 999.0;

/// α = 1, and σ grows geometrically.
#[derive(Debug)]
struct VarianceExploding;

impl VarianceExploding {
    const FIRST_SIGMA: f64 = 0.01;
    /// d ln σ / d index, which takes σ to about 80.
    const GROWTH: f64 = 0.009;
}

impl Curve for VarianceExploding {
    fn at(&self, index: f64) -> Level {
        Level { index, alpha: 1.0, sigma: Self::FIRST_SIGMA * (Self::GROWTH * index).exp() }
    }

    fn index_of_rho(&self, rho: f64) -> f64 {
        ((rho / Self::FIRST_SIGMA).ln() / Self::GROWTH).min(LAST_INDEX)
    }

    fn drift(&self, _index: f64) -> f64 {
        0.0
    }

    fn diffusion_squared(&self, index: f64) -> f64 {
        2.0 * Self::GROWTH * self.at(index).sigma.powi(2)
    }
}

/// α = 1 − t and σ = t.
#[derive(Debug)]
struct Flow;

impl Flow {
    const TIME_PER_INDEX: f64 = 1.0 / (LAST_INDEX + 1.0);
}

impl Curve for Flow {
    fn at(&self, index: f64) -> Level {
        let time = (index + 1.0) * Self::TIME_PER_INDEX;
        Level { index, alpha: 1.0 - time, sigma: time }
    }

    fn index_of_rho(&self, rho: f64) -> f64 {
        rho / (1.0 + rho) / Self::TIME_PER_INDEX - 1.0
    }

    fn drift(&self, index: f64) -> f64 {
        -Self::TIME_PER_INDEX / self.at(index).alpha
    }

    fn diffusion_squared(&self, index: f64) -> f64 {
        2.0 * Self::TIME_PER_INDEX * self.at(index).rho()
    }
}

/// A variance-preserving, a variance-exploding and a flow schedule, each after its name. None clips.
pub fn schedules(prediction_type: Prediction) -> [(&'static str, Schedule); 3] {
    schedules_with(ScheduleConfig { prediction_type, clip_sample: false, ..Default::default() })
}

/// The same three curves, with these conventions.
pub fn schedules_with(config: ScheduleConfig) -> [(&'static str, Schedule); 3] {
    [
        ("variance-preserving", Schedule::new(config.clone()).unwrap()),
        ("variance-exploding", Schedule::with_curve(config.clone(), VarianceExploding)),
        ("flow", Schedule::with_curve(config, Flow)),
    ]
}

#[test]
fn each_curve_agrees_with_its_inverse_and_its_derivatives() {
    const STEP: f64 = 1e-5;
    for (name, schedule) in schedules(Prediction::Epsilon) {
        for index in [0.5, 17.0, 400.25, 990.0] {
            let level = schedule.at(index);
            let before = schedule.at(index - STEP);
            let drift = (level.alpha / before.alpha).ln() / STEP;
            let diffusion_squared = before.transition_variance(level) / STEP;
            assert!((schedule.at_rho(level.rho()).index - index).abs() < 1e-6, "{name} at {index}");
            assert!((schedule.drift(index) - drift).abs() < 1e-6, "{name} at {index}");
            assert!((schedule.diffusion_squared(index) / diffusion_squared - 1.0).abs() < 1e-4, "{name} at {index}");
        }
    }
}
