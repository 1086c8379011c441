//! Back through a convolution's gain, residual and bias.

use super::{Target, blocks, fold_blocks};
use crate::kernels::buffer::Disjoint;
use crate::kernels::engine::dispatch_vector;
use crate::kernels::vector::Vector;
use crate::kernels::{Engine, Pool, padded};

/// Multiplies `gradient` by `gain`, passes it on to `residual`, and returns its sum over the pixels.
/// `scratch` holds [`BLOCKS`](super::BLOCKS) padded pixels.
pub fn output_gradient<'a>(
    (engine, pool): (Engine, &mut Pool),
    (gradient, channels): (&mut [f32], usize),
    gain: f32,
    residual: Option<Target>,
    scratch: &'a mut [f32],
) -> &'a [f32] {
    let stride = padded(channels);
    let pixels = gradient.len() / stride;
    let (size, count) = blocks(pixels);
    assert!(residual.as_ref().is_none_or(|residual| residual.values.len() == gradient.len()));
    scratch[..count * stride].fill(0.0);
    let (gradient, sums) = (Disjoint::new(gradient), Disjoint::new(scratch));
    let residual = residual.map(|residual| (Disjoint::new(residual.values), residual.accumulate));
    // SAFETY: the lengths are checked, an engine's instructions exist, and a task is one block.
    dispatch_vector!(engine, V => pool.run(count, &|block, _| unsafe {
        V::compile(#[inline(always)] || {
            for pixel in block * size..pixels.min((block + 1) * size) {
                for channel in (0..stride).step_by(V::LANES) {
                    let at = pixel * stride + channel;
                    let value = V::load(gradient.at(at)) * V::splat(gain);
                    if gain != 1.0 {
                        value.store(gradient.at(at));
                    }
                    if let Some((residual, accumulate)) = residual {
                        value.put(residual.at(at), V::LANES, accumulate);
                    }
                    value.put(sums.at(block * stride + channel), V::LANES, true);
                }
            }
        })
    }));
    fold_blocks(scratch, count, stride);
    &scratch[..stride]
}
