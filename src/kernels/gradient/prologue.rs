//! The backward pass of an [`Input`]: upsampling, SiLU, the affine map and the norm. The forward pass stored none of
//! their results, so they are computed again from the sources.

use super::blocks::{BLOCKS, PixelBlocks};
use super::target::GradientTarget;
use crate::kernels::buffer::{CACHE_LINE, map_len, padded};
use crate::kernels::dispatch::dispatch_vector;
use crate::kernels::engine::Engine;
use crate::kernels::norm::group_spans;
use crate::kernels::pointer::SharedMut;
use crate::kernels::pool::Pool;
use crate::kernels::prologue::{Input, InputMap};
use crate::kernels::simd::Vector;

/// The gradient of an input before its SiLU, at the size of its sources.
pub struct InputGradient<'a> {
    input: &'a Input<'a>,
    values: &'a [f32],
    /// For each padded channel, the gradient's sum over the pixels.
    pub gradient_sums: &'a [f32],
    /// Likewise, that of the gradient times the normalised source.
    pub product_sums: &'a [f32],
}

/// The scale and shift of each padded channel that only normalise, without the learned affine map.
#[derive(Clone, Copy)]
pub struct Normalisation<'a> {
    pub scale: &'a [f32],
    pub shift: &'a [f32],
}

/// What a norm adds to its sources' gradient: `slope * source + offset`, for each padded channel.
pub struct NormGradient<'a> {
    pub slope: &'a mut [f32],
    pub offset: &'a mut [f32],
}

impl<'a> InputGradient<'a> {
    pub fn scratch_len(source_pixels: usize, depth: usize) -> usize {
        (source_pixels + 2 * BLOCKS) * depth
    }

    /// `gradient` is that of the input, or with `average` that of its 2x2 means. It has no gaps between the sources'
    /// channels, and is followed by a spare cache line.
    pub fn new(
        engine: Engine,
        pool: &mut Pool,
        input: &'a Input<'a>,
        gradient: &[f32],
        average: bool,
        normalisation: Normalisation,
        scratch: &'a mut [f32],
    ) -> Self {
        let Normalisation { scale: norm_scale, shift: norm_shift } = normalisation;
        input.check();
        let depth = input.depth();
        let [height, width] = input.source_size();
        let channels = input.sources.iter().map(|source| source.channels).sum();
        let gradient_size = input.pooled_size(average);
        assert!(gradient.len() >= CACHE_LINE && gradient.len() - CACHE_LINE >= map_len(gradient_size, channels));
        assert_eq!(norm_scale.len(), depth);
        assert_eq!(norm_shift.len(), depth);
        let blocks = PixelBlocks::new(height * width);
        let (values, sums) = scratch.split_at_mut(map_len([height, width], depth));
        sums[..blocks.count() * 2 * depth].fill(0.0);

        let args = ActivationBackward {
            input,
            depth,
            source_width: width,
            gradient,
            gradient_size,
            gradient_stride: padded(channels),
            average,
            norm_scale,
            norm_shift,
        };
        let out = SharedMut::new(values);
        let block_sums = SharedMut::new(sums);
        // SAFETY: the CPU supports `V`, and the lengths are asserted above. The scratch has `depth` floats for each
        // pixel and two rows of sums for each block, and a task writes only those of its own block.
        dispatch_vector!(engine, V => unsafe {
            pool.run(blocks.count(), &|block, _| V::with_features(#[inline(always)] || {
                for pixel in blocks.pixels(block) {
                    args.run_pixel::<V>(pixel, out.at(pixel * depth), block_sums.at(block * 2 * depth));
                }
            }));
        });
        blocks.reduce(sums, 2 * depth);
        Self { input, values, gradient_sums: &sums[..depth], product_sums: &sums[depth..2 * depth] }
    }

    /// Fills in `norm`, which starts as zeros, for a group norm that normalises with this scale and shift.
    pub fn through_norm(&self, groups: usize, normalisation: Normalisation, norm: &mut NormGradient) {
        let sources = self.input.sources;
        let [height, width] = self.input.source_size();
        let group_size = sources.iter().map(|source| source.channels).sum::<usize>() / groups;
        let count = (group_size * height * width) as f32;
        for group in 0..groups {
            let channels = || group_spans(sources, group, group_size).flat_map(|span| span.input_channels());
            let group_mean = |sums: &[f32]| channels().map(|at| self.input.scale[at] * sums[at]).sum::<f32>() / count;
            let mean_gradient = group_mean(self.gradient_sums);
            let mean_product = group_mean(self.product_sums);
            for at in channels() {
                norm.slope[at] = -mean_product * normalisation.scale[at];
                norm.offset[at] = -mean_gradient - mean_product * normalisation.shift[at];
            }
        }
    }

    /// Writes the gradient of source number `index`.
    pub fn source(&self, engine: Engine, pool: &mut Pool, index: usize, norm: &NormGradient, target: GradientTarget) {
        let input = self.input;
        let depth = input.depth();
        let InputMap { values, channels, .. } = input.sources[index];
        let padded_start: usize = input.sources[..index].iter().map(|source| padded(source.channels)).sum();
        let stride = padded(channels);
        assert_eq!(target.values.len(), values.len());
        assert_eq!(norm.slope.len(), depth);
        assert_eq!(norm.offset.len(), depth);
        let blocks = PixelBlocks::new(values.len() / stride);
        let out = SharedMut::new(target.values);
        // SAFETY: the CPU supports `V`. `new` checked the input, and gave `self.values` `depth` floats for each of its
        // pixels. The norm's vectors have that depth, the target is as long as the source, and a task has its own
        // pixels.
        dispatch_vector!(engine, V => unsafe {
            pool.run(blocks.count(), &|block, _| V::with_features(#[inline(always)] || {
                for pixel in blocks.pixels(block) {
                    for at in (0..stride).step_by(V::LANES) {
                        let at_channel = |values: &[f32]| values.as_ptr().add(padded_start + at);
                        let value = V::load(values.as_ptr().add(pixel * stride + at));
                        let slope = V::load(at_channel(norm.slope));
                        let from_norm = value.mul_add(slope, V::load(at_channel(norm.offset)));
                        // In the padding the gradient holds the next source's channels, so those lanes are left out.
                        let lanes = channels.saturating_sub(at);
                        let direct = V::load_partial(at_channel(self.values).add(pixel * depth), lanes);
                        let gradient = direct.mul_add(V::load(at_channel(input.scale)), from_norm);
                        gradient.store_or_add(out.at(pixel * stride + at), V::LANES, target.accumulate);
                    }
                }
            }));
        });
    }
}

/// The backward pass of the pooling, the upsampling and the SiLU.
struct ActivationBackward<'a> {
    input: &'a Input<'a>,
    depth: usize,
    source_width: usize,
    gradient: &'a [f32],
    gradient_size: [usize; 2],
    gradient_stride: usize,
    average: bool,
    norm_scale: &'a [f32],
    norm_shift: &'a [f32],
}

impl ActivationBackward<'_> {
    /// Writes the gradient at one pixel of the sources to `out`, and adds to the two rows of `sums`.
    ///
    /// # Safety
    /// The CPU supports `V`, the input has passed its check, and `pixel` is within its sources. The gradient has its
    /// size and a spare cache line, and the norm's vectors have the depth. `out` is writable for the depth, and `sums`
    /// is readable and writable for twice the depth.
    #[inline(always)]
    unsafe fn run_pixel<V: Vector>(&self, pixel: usize, out: *mut f32, sums: *mut f32) {
        let input = self.input;
        let upsampling = if input.upsample { 2 } else { 1 };
        let pooling_shift = usize::from(self.average);
        let pooling_weight = if self.average { 0.25 } else { 1.0 };
        let [gradient_height, gradient_width] = self.gradient_size;

        // These are the pixels of the gradient that this pixel of the sources went into.
        let mut consumers = [self.gradient.as_ptr(); 4];
        let mut consumer_count = 0;
        for corner in 0..upsampling * upsampling {
            let y = (pixel / self.source_width * upsampling + corner / 2) >> pooling_shift;
            let x = (pixel % self.source_width * upsampling + corner % 2) >> pooling_shift;
            if y < gradient_height && x < gradient_width {
                consumers[consumer_count] = self.gradient.as_ptr().add((y * gradient_width + x) * self.gradient_stride);
                consumer_count += 1;
            }
        }

        // The gradient has no gaps between the sources, and every other buffer pads each source.
        let mut gradient_start = 0;
        let mut channel = 0;
        for source in input.sources {
            let values = source.values.as_ptr().add(pixel * padded(source.channels));
            for at in (0..padded(source.channels)).step_by(V::LANES) {
                let at_channel = |values: &[f32]| values.as_ptr().add(channel);
                let value = V::load(values.add(at));
                let mut gradient = V::splat(0.0);
                for consumer in &consumers[..consumer_count] {
                    gradient = V::load(consumer.add(gradient_start + at)).scaled_add(pooling_weight, gradient);
                }
                if input.silu {
                    let argument = value.mul_add(V::load(at_channel(input.scale)), V::load(at_channel(input.shift)));
                    gradient = gradient * argument.silu_derivative();
                }
                gradient.store(out.add(channel));
                let normalised =
                    value.mul_add(V::load(at_channel(self.norm_scale)), V::load(at_channel(self.norm_shift)));
                gradient.store_or_add(sums.add(channel), V::LANES, true);
                (gradient * normalised).store_or_add(sums.add(self.depth + channel), V::LANES, true);
                channel += V::LANES;
            }
            gradient_start += source.channels;
        }
    }
}
