//! Activations, sums and products that no convolution takes in, and their gradients.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use serde::{Deserialize, Serialize};

use super::buffer::{Disjoint, padded};
use super::engine::{Engine, dispatch_vector};
use super::pool::Pool;
use super::vector::Vector;

/// Values in one task.
const TASK_LEN: usize = 1 << 13;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activation {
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

impl Activation {
    pub const IDENTITY: Self = Self::Linear { factor: 1.0, offset: 0.0 };

    /// The value and the slope.
    #[inline(always)]
    pub(super) fn at<V: Vector>(self, x: V) -> (V, V) {
        let (zero, one) = (x.constant(0.0), x.constant(1.0));
        let is_positive = one.min(zero.max(x * x.constant(1e30)));
        match self {
            Self::Linear { factor, offset } => (x.scaled_add(factor, x.constant(offset)), x.constant(factor)),
            Self::Relu => (zero.max(x), is_positive),
            Self::Swish { factor } => {
                let scaled = x * x.constant(factor);
                (x * scaled.sigmoid(), scaled.silu_slope())
            }
            Self::Gelu => {
                // The normal distribution's tail, to 1e-7 (Abramowitz and Stegun, 7.1.26).
                let size = x.max(zero - x);
                let (t, mut series) = (one / size.scaled_add(0.327_591_1 * FRAC_1_SQRT_2, one), zero);
                for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                    series = (series + x.constant(0.5 * coefficient)) * t;
                }
                let bell = (x * x * x.constant(-0.5 * LOG2_E)).exp2(false);
                let tail = series * bell;
                let below = is_positive.mul_add(tail.scaled_add(-2.0, one), tail);
                (x * below, (x * bell).scaled_add(0.398_942_3, below))
            }
        }
    }
}

/// A run of a map's channels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub first: usize,
    /// The channels of the whole map.
    pub of: usize,
}

/// An activation of one part, and then optionally its sum or product with another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pointwise {
    pub channels: usize,
    pub activation: Activation,
    /// One part or two.
    pub parts: Vec<Part>,
    pub multiplies: bool,
}

impl Pointwise {
    pub fn run(&self, cpu: (Engine, &mut Pool), maps: &[&[f32]], out: &mut [f32]) {
        self.sweep(cpu, maps, None, out);
    }

    /// Adds the gradient of part number `part` to `target`, which is its whole map's.
    pub fn add_gradient(
        &self,
        cpu: (Engine, &mut Pool),
        maps: &[&[f32]],
        (part, gradient): (usize, &[f32]),
        target: &mut [f32],
    ) {
        self.sweep(cpu, maps, Some((part, gradient)), target);
    }

    fn sweep(
        &self,
        (engine, pool): (Engine, &mut Pool),
        maps: &[&[f32]],
        back: Option<(usize, &[f32])>,
        out: &mut [f32],
    ) {
        let (channels, stride) = (self.channels, padded(self.channels));
        let (pixels, last) = (maps[0].len() / padded(self.parts[0].of), self.parts.len() - 1);
        let fits =
            |(part, map): (&Part, &&[f32])| part.first + channels <= part.of && map.len() == pixels * padded(part.of);
        assert!(maps.len() == self.parts.len() && self.parts.iter().zip(maps).all(fits));
        assert_eq!(back.map_or(out.len(), |(_, gradient)| gradient.len()), pixels * stride);
        assert!(back.is_none_or(|(part, _)| out.len() == maps[part].len()));
        let (out, size) = (Disjoint::new(out), TASK_LEN.div_ceil(stride));
        // SAFETY: the lengths are checked, an engine's instructions exist, and a task has its own pixels.
        dispatch_vector!(engine, V => pool.run(pixels.div_ceil(size), &|task, _| unsafe {
            V::compile(#[inline(always)] || {
                for pixel in task * size..pixels.min((task + 1) * size) {
                    let start = |part: usize| pixel * padded(self.parts[part].of) + self.parts[part].first;
                    let [first, second] = [0, last].map(|part| maps[part].as_ptr().add(start(part)));
                    for at in (0..channels).step_by(V::LANES) {
                        let lanes = channels - at;
                        let (value, slope) = self.activation.at(V::load_first(first.add(at), lanes));
                        let other = if last == 0 { V::splat(0.0) } else { V::load_first(second.add(at), lanes) };
                        let Some((part, gradient)) = back else {
                            let result = if self.multiplies { value * other } else { value + other };
                            result.put(out.at(pixel * stride + at), lanes, false);
                            continue;
                        };
                        let factor = match (part, self.multiplies) {
                            (0, true) => slope * other,
                            (0, false) => slope,
                            (_, true) => value,
                            (_, false) => V::splat(1.0),
                        };
                        (V::load(gradient.as_ptr().add(pixel * stride + at)) * factor).put(out.at(start(part) + at), lanes, true);
                    }
                    if back.is_none() {
                        out.at(pixel * stride + channels).write_bytes(0, stride - channels);
                    }
                }
            })
        }));
    }
}
