//! Activation functions and their derivatives.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use serde::{Deserialize, Serialize};

use super::simd::{Accuracy, Vector};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Nonlinearity {
    /// `x * factor + offset`.
    Linear {
        factor: f32,
        offset: f32,
    },
    Relu,
    /// `x * sigmoid(factor * x)`.
    Swish {
        factor: f32,
    },
    Gelu,
}

/// An activation at one vector of arguments. The compiler drops whichever field is not used.
pub(super) struct Activated<V> {
    pub value: V,
    pub derivative: V,
}

impl Nonlinearity {
    pub const IDENTITY: Self = Self::Linear { factor: 1.0, offset: 0.0 };

    #[inline(always)]
    pub(super) fn evaluate<V: Vector>(self, x: V) -> Activated<V> {
        match self {
            Self::Linear { factor, offset } => {
                Activated { value: x.scaled_add(factor, x.constant(offset)), derivative: x.constant(factor) }
            }
            Self::Relu => Activated { value: x.constant(0.0).max(x), derivative: step(x) },
            Self::Swish { factor } => {
                let scaled = x * x.constant(factor);
                Activated { value: x * scaled.sigmoid(), derivative: scaled.silu_derivative() }
            }
            Self::Gelu => gelu(x),
        }
    }
}

/// One where `x` is positive and zero elsewhere. It clamps a steep line, because [`Vector`] has no comparisons.
#[inline(always)]
fn step<V: Vector>(x: V) -> V {
    x.constant(1.0).min(x.constant(0.0).max(x * x.constant(1e30)))
}

/// GELU, for a value that goes into a product of this accuracy.
#[inline(always)]
pub(super) fn gelu_value<V: Vector>(x: V, accuracy: Accuracy) -> V {
    // This is a minimax fit of minus Φ's logit in base 2, over x, as a polynomial in x². It is right to 3e-5 in the result.
    const LOGIT: [f32; 3] = [0.001_014_482, -0.106_776_73, -2.301_120_5];
    // The fit turns back further out, where Φ is already 0 or 1.
    const LARGEST_SQUARE: f32 = 36.0;
    if accuracy == Accuracy::Full {
        return gelu(x).value;
    }
    let square = x.constant(LARGEST_SQUARE).min(x * x);
    let slope = square.scaled_add(LOGIT[0], x.constant(LOGIT[1])).mul_add(square, x.constant(LOGIT[2]));
    x / (x.constant(1.0) + (x * slope).exp2(accuracy))
}

/// `x Φ(x)`, where Φ is the normal distribution function. Its tail is right to 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
fn gelu<V: Vector>(x: V) -> Activated<V> {
    const FRAC_1_SQRT_2PI: f32 = 0.398_942_3;
    let zero = x.constant(0.0);
    let one = x.constant(1.0);
    let magnitude = x.max(zero - x);
    let t = one / magnitude.scaled_add(0.327_591_1 * FRAC_1_SQRT_2, one);
    let mut series = zero;
    for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = (series + x.constant(0.5 * coefficient)) * t;
    }
    let gaussian = (x * x * x.constant(-0.5 * LOG2_E)).exp2(Accuracy::Full);
    let tail = series * gaussian;
    // Φ(x) is the tail for a negative x, and one less the tail for a positive x.
    let cdf = step(x).mul_add(tail.scaled_add(-2.0, one), tail);
    Activated { value: x * cdf, derivative: (x * gaussian).scaled_add(FRAC_1_SQRT_2PI, cdf) }
}
