//! Linear combinations of image-sized terms, with operators so that a sampler reads as its paper's formula.

use std::ops::{Add, Mul, Sub};

/// An image-sized quantity that a step can read. Indices count evaluations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Term {
    /// The noise that the seed gives first.
    Start,
    /// The latent of the image to start from.
    InitLatent,
    /// The fitted solver's mean image.
    MeanImage,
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

impl Sum {
    /// A term that nothing reads is never made, so this also saves the draws of noise that has no weight.
    pub fn without_zeros(mut self) -> Self {
        self.0.retain(|&(_, weight)| weight != 0.0);
        self
    }

    pub fn terms(&self) -> impl Iterator<Item = Term> {
        self.0.iter().map(|&(term, _)| term)
    }
}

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

impl Add for Term {
    type Output = Sum;

    fn add(self, other: Term) -> Sum {
        Sum::from(self) + other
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
