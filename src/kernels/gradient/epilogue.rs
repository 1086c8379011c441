//! The backward pass of a convolution's gain, residual and bias.

use super::blocks::PixelBlocks;
use super::target::GradientTarget;
use crate::kernels::buffer::padded;
use crate::kernels::dispatch::dispatch_vector;
use crate::kernels::engine::Engine;
use crate::kernels::pointer::SharedMut;
use crate::kernels::pool::Pool;
use crate::kernels::simd::Vector;

/// Multiplies `gradient` by `gain` and passes it on to `residual`. Returns its sum over the pixels, which is the
/// gradient of the bias. `scratch` holds [`BLOCKS`](super::BLOCKS) padded pixels.
pub fn output_gradient<'a>(
    engine: Engine,
    pool: &mut Pool,
    gradient: &mut [f32],
    channels: usize,
    gain: f32,
    residual: Option<GradientTarget>,
    scratch: &'a mut [f32],
) -> &'a [f32] {
    let stride = padded(channels);
    let blocks = PixelBlocks::new(gradient.len() / stride);
    assert!(residual.as_ref().is_none_or(|residual| residual.values.len() == gradient.len()));
    scratch[..blocks.count() * stride].fill(0.0);
    let sums = SharedMut::new(scratch);
    let gradient = SharedMut::new(gradient);
    let accumulate = residual.as_ref().is_some_and(|residual| residual.accumulate);
    let residual = residual.map(|residual| SharedMut::new(residual.values));
    // SAFETY: the CPU supports `V`. The blocks cover whole pixels of the gradient, the residual is as long, and the
    // fill has shown that the scratch has a row of sums for each block. A task touches only its own pixels and its own
    // row.
    dispatch_vector!(engine, V => unsafe {
        pool.run(blocks.count(), &|block, _| V::with_features(#[inline(always)] || {
            for pixel in blocks.pixels(block) {
                for channel in (0..stride).step_by(V::LANES) {
                    let at = pixel * stride + channel;
                    let value = V::load(gradient.at(at)) * V::splat(gain);
                    if gain != 1.0 {
                        value.store(gradient.at(at));
                    }
                    if let Some(residual) = residual {
                        value.store_or_add(residual.at(at), V::LANES, accumulate);
                    }
                    value.store_or_add(sums.at(block * stride + channel), V::LANES, true);
                }
            }
        }));
    });
    blocks.reduce(scratch, stride);
    &scratch[..stride]
}
