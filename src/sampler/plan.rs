//! A sampler as data: when to evaluate the network, and how to combine what it has said.

use std::ops::{Add, Mul, Sub};

use super::blurring::Blurring;
use super::calm::Calm;
use crate::process::{Basis, Level, Prediction, Schedule};

/// An image-sized quantity that a step can read. Indices count evaluations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The noise that the seed gives first.
    Start,
    /// The plan's constant image.
    Given,
    /// The network's input.
    State(usize),
    /// The predicted noise, ε.
    Noise(usize),
    /// The predicted clean image, x̂₀.
    Clean(usize),
    /// x̂₀ clipped to the plan's bound.
    Clipped(usize),
    /// New Gaussian noise, drawn after that evaluation.
    Fresh(usize),
}

/// A linear combination of terms, each at most once.
#[derive(Clone, Debug, Default)]
pub struct Sum(pub Vec<(Term, f64)>);

impl From<Term> for Sum {
    fn from(term: Term) -> Self {
        Self(vec![(term, 1.0)])
    }
}

impl<T: Into<Sum>> Add<T> for Sum {
    type Output = Sum;

    fn add(mut self, other: T) -> Sum {
        for (term, weight) in other.into().0 {
            match self.0.iter_mut().find(|(known, _)| *known == term) {
                Some((_, known)) => *known += weight,
                None => self.0.push((term, weight)),
            }
        }
        self
    }
}

impl<T: Into<Sum>> Sub<T> for Sum {
    type Output = Sum;

    fn sub(self, other: T) -> Sum {
        self + -1.0 * other.into()
    }
}

impl Sub for Term {
    type Output = Sum;

    fn sub(self, other: Term) -> Sum {
        Sum::from(self) - other
    }
}

impl Mul<Sum> for f64 {
    type Output = Sum;

    fn mul(self, mut sum: Sum) -> Sum {
        sum.0.iter_mut().for_each(|(_, weight)| *weight *= self);
        sum
    }
}

impl Mul<Term> for f64 {
    type Output = Sum;

    fn mul(self, term: Term) -> Sum {
        Sum(vec![(term, self)])
    }
}

impl std::iter::Sum for Sum {
    fn sum<I: Iterator<Item = Sum>>(sums: I) -> Sum {
        sums.fold(Sum::default(), Sum::add)
    }
}

/// One evaluation of the network, and the state that follows it.
#[derive(Clone, Debug)]
pub struct Step {
    pub level: Level,
    pub next: Sum,
}

/// Scales a step's fresh noise by what the network knows of each pixel's variance.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub floor: f64,
    pub slope: f64,
    pub cap: f64,
}

impl Spread {
    /// No value from −1 to 1 has a variance above 1.
    pub fn deviation(self, clean_variance: f32) -> f32 {
        (self.floor as f32 + self.slope as f32 * clean_variance.clamp(0.0, 1.0)).sqrt().min(self.cap as f32)
    }
}

/// A whole trajectory.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Where each evaluation is made.
    pub levels: Vec<Level>,
    /// `[state][band]`: each evaluation's input, and then the image.
    pub states: Vec<Vec<Sum>>,
    /// What terms are held in. Without one they are pixels, which are all one band.
    pub basis: Option<Basis>,
    /// What replaces the weights of every state but the first, in blurring diffusion.
    pub blurring: Option<Blurring>,
    /// One for each evaluation, or none.
    pub spreads: Vec<Spread>,
    /// The values of [`Term::Given`].
    pub given: Vec<f32>,
    /// If not empty, each image draws its own [`Term::Given`] with these deviations, before its start.
    pub given_deviation: Vec<f32>,
    /// The pixels at which the image must equal the given one.
    pub kept: Vec<usize>,
    /// What is done to the finished image, and its shape.
    pub calm: Option<(Calm, [usize; 3])>,
    pub prediction: Prediction,
    /// The bound of [`Term::Clipped`].
    pub clip: f64,
}

impl Plan {
    /// These steps on pixels, from pure noise.
    pub fn new(schedule: &Schedule, steps: Vec<Step>) -> Self {
        let (levels, sums): (Vec<_>, Vec<_>) = steps.into_iter().map(|step| (step.level, step.next)).unzip();
        let nonzero = |sum: Sum| vec![Sum(sum.0.into_iter().filter(|&(_, weight)| weight != 0.0).collect())];
        Self {
            levels,
            states: [Term::Start.into()].into_iter().chain(sums).map(nonzero).collect(),
            basis: None,
            blurring: None,
            spreads: Vec::new(),
            given: Vec::new(),
            given_deviation: Vec::new(),
            kept: Vec::new(),
            calm: None,
            prediction: schedule.config().prediction_type,
            clip: schedule.config().clip_sample_range,
        }
    }
}

/// A step from each level but the last; `next` gets the step's number and its two ends.
pub fn each_step(levels: &[Level], mut next: impl FnMut(usize, Level, Level) -> Sum) -> Vec<Step> {
    levels.windows(2).enumerate().map(|(n, ends)| Step { level: ends[0], next: next(n, ends[0], ends[1]) }).collect()
}

/// The exact step from `s` to `t` if the predicted noise stayed at `noise`.
pub fn constant_noise_step(n: usize, s: Level, t: Level, noise: impl Into<Sum>) -> Sum {
    t.alpha / s.alpha * Term::State(n) + t.alpha * (t.rho() - s.rho()) * noise.into()
}
