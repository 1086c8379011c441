//! A sampler as data: when to evaluate the network, and how to combine what it has said.

use std::ops::{Add, Mul, Sub};

use crate::process::{Level, Prediction};

/// An image-sized quantity that a step can read. Indices count evaluations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The network's input. State 0 is the start noise.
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

/// A whole trajectory. The state after the last step is the image.
#[derive(Clone, Debug)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub prediction: Prediction,
    /// The bound of [`Term::Clipped`].
    pub clip: f64,
}

/// A step from each level but the last; `next` gets the step's number and its two ends.
pub fn each_step(levels: &[Level], mut next: impl FnMut(usize, Level, Level) -> Sum) -> Vec<Step> {
    levels.windows(2).enumerate().map(|(n, ends)| Step { level: ends[0], next: next(n, ends[0], ends[1]) }).collect()
}

/// The exact step from `s` to `t` if the predicted noise stayed at `noise`.
pub fn constant_noise_step(n: usize, s: Level, t: Level, noise: impl Into<Sum>) -> Sum {
    t.alpha / s.alpha * Term::State(n) + t.alpha * (t.rho() - s.rho()) * noise.into()
}
