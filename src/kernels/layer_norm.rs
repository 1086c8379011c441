//! Normalisation of each token over its channels, and its gradient. The affine map that follows it
//! is applied by whatever reads it.

use super::buffer::{Disjoint, padded};
use super::engine::{Engine, dispatch_vector};
use super::gradient::Target;
use super::pool::Pool;
use super::vector::Vector;

const TOKENS: usize = 32;

/// Writes the normalised `values` to `target`; or, given the gradient of those, that of `values`.
pub fn layer_norm(
    (engine, pool): (Engine, &mut Pool),
    (values, channels): (&[f32], usize),
    epsilon: f32,
    gradient: Option<&[f32]>,
    target: Target,
) {
    assert!(target.values.len() == values.len() && gradient.is_none_or(|gradient| gradient.len() == values.len()));
    let (stride, out) = (padded(channels), Disjoint::new(target.values));
    let (tokens, share) = (values.len() / stride, 1.0 / channels as f32);
    // SAFETY: the lengths are checked, an engine's instructions exist, and a task has its own tokens.
    dispatch_vector!(engine, V => pool.run(tokens.div_ceil(TOKENS), &|task, _| unsafe {
        V::compile(#[inline(always)] || {
            for start in (task * TOKENS..tokens.min((task + 1) * TOKENS)).map(|token| token * stride) {
                let (from, zero, ones) = (values.as_ptr().add(start), V::splat(0.0), [1.0; padded(1)]);
                let (mut sums, mut squares, mut slopes, mut moments) = (zero, zero, zero, zero);
                for at in (0..stride).step_by(V::LANES) {
                    sums = sums + V::load(from.add(at));
                }
                let mean = V::splat(sums.sum() * share);
                for at in (0..channels).step_by(V::LANES) {
                    let distance = (V::load(from.add(at)) - mean) * V::load_first(ones.as_ptr(), channels - at);
                    squares = distance.mul_add(distance, squares);
                    if let Some(gradient) = gradient {
                        let slope = V::load(gradient.as_ptr().add(start + at));
                        (slopes, moments) = (slopes + slope, slope.mul_add(distance, moments));
                    }
                }
                let factor = 1.0 / (squares.sum() * share + epsilon).sqrt();
                let (offset, tilt) = (V::splat(slopes.sum() * share), -moments.sum() * share * factor * factor);
                for at in (0..channels).step_by(V::LANES) {
                    let mut value = V::load(from.add(at)) - mean;
                    if let Some(gradient) = gradient {
                        value = value.scaled_add(tilt, V::load(gradient.as_ptr().add(start + at)) - offset);
                    }
                    (value * V::splat(factor)).put(out.at(start + at), channels - at, target.accumulate);
                }
                out.at(start + channels).write_bytes(0, stride - channels);
            }
        })
    }));
}
