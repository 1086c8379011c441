//! Back through an [`Input`]: upsampling, SiLU, the affine map and the norm. None of those was
//! stored, so they are computed again from the sources.

use super::{BLOCKS, Target, blocks, fold_blocks};
use crate::kernels::buffer::Disjoint;
use crate::kernels::engine::dispatch_vector;
use crate::kernels::norm::spans;
use crate::kernels::vector::Vector;
use crate::kernels::{Engine, Input, Pool, Source, padded};

/// The gradient of an input before its SiLU, at the size of its sources.
pub struct InputGradient<'a> {
    input: &'a Input<'a>,
    values: &'a [f32],
    /// For each padded channel, the sum over pixels of the gradient, and of it times the normalised source.
    pub sums: [&'a [f32]; 2],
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

    /// `gradient` is the input's, or with `average` that of its 2x2 means. It has no gaps between
    /// the sources' channels, and a line of slack after it. `normal` is the norm's own scale and shift.
    pub fn new(
        (engine, pool): (Engine, &mut Pool),
        input: &'a Input<'a>,
        (gradient, average): (&[f32], bool),
        normal: [&[f32]; 2],
        scratch: &'a mut [f32],
    ) -> Self {
        input.check();
        let (depth, [height, width]) = (input.depth(), input.source_size());
        let stride = padded(input.sources.iter().map(|source| source.channels).sum());
        let outer = input.size.map(|side| side >> usize::from(average));
        assert!(gradient.len() >= outer[0] * outer[1] * stride + padded(1));
        assert!(normal.iter().all(|vector| vector.len() == depth));
        let (size, count) = blocks(height * width);
        let (values, sums) = scratch.split_at_mut(height * width * depth);
        sums[..count * 2 * depth].fill(0.0);
        let (out, totals) = (Disjoint::new(values), Disjoint::new(sums));
        let (side, share) = (1 + usize::from(input.upsample), if average { 0.25 } else { 1.0 });
        // SAFETY: the lengths are checked, an engine's instructions exist, and a task is one block.
        dispatch_vector!(engine, V => pool.run(count, &|block, _| unsafe {
            V::compile(#[inline(always)] || {
                let totals = totals.at(block * 2 * depth);
                for pixel in block * size..(height * width).min((block + 1) * size) {
                    // The pixels of the gradient that this pixel of the sources went into.
                    let (mut readers, mut found) = ([gradient.as_ptr(); 4], 0);
                    for corner in 0..side * side {
                        let (y, x) = (pixel / width * side + corner / 2, pixel % width * side + corner % 2);
                        let (y, x) = (y >> usize::from(average), x >> usize::from(average));
                        if y < outer[0] && x < outer[1] {
                            readers[found] = gradient.as_ptr().add((y * outer[1] + x) * stride);
                            found += 1;
                        }
                    }
                    let (mut start, mut channel) = (0, 0);
                    for source in input.sources {
                        let from = source.values.as_ptr().add(pixel * padded(source.channels));
                        for at in (0..padded(source.channels)).step_by(V::LANES) {
                            let vector = |of: &[f32]| of.as_ptr().add(channel);
                            let (value, mut sum) = (V::load(from.add(at)), V::splat(0.0));
                            for reader in &readers[..found] {
                                sum = V::load(reader.add(start + at)).scaled_add(share, sum);
                            }
                            if input.silu {
                                sum = sum * value.mul_add(V::load(vector(input.scale)), V::load(vector(input.shift))).silu_slope();
                            }
                            sum.store(out.at(pixel * depth + channel));
                            let normalised = value.mul_add(V::load(vector(normal[0])), V::load(vector(normal[1])));
                            sum.put(totals.add(channel), V::LANES, true);
                            (sum * normalised).put(totals.add(depth + channel), V::LANES, true);
                            channel += V::LANES;
                        }
                        start += source.channels;
                    }
                }
            })
        }));
        fold_blocks(sums, count, 2 * depth);
        Self { input, values, sums: [&sums[..depth], &sums[depth..2 * depth]] }
    }

    /// Fills in `norm`, which is zero, for a norm of `groups` with this scale and shift of its own.
    pub fn through_norm(&self, groups: usize, normal: [&[f32]; 2], norm: &mut NormGradient) {
        let (sources, [height, width]) = (self.input.sources, self.input.source_size());
        let channels = sources.iter().map(|source| source.channels).sum::<usize>() / groups;
        let count = (channels * height * width) as f32;
        for group in 0..groups {
            let places = || {
                let spans = spans(sources, group * channels, channels);
                spans.flat_map(|(_, channels, offset)| offset + channels.start..offset + channels.end)
            };
            let [mean, moment] =
                self.sums.map(|sums| places().map(|at| self.input.scale[at] * sums[at]).sum::<f32>() / count);
            for at in places() {
                (norm.slope[at], norm.offset[at]) = (-moment * normal[0][at], -mean - moment * normal[1][at]);
            }
        }
    }

    /// Writes the gradient of source number `index`.
    pub fn source(&self, (engine, pool): (Engine, &mut Pool), index: usize, norm: &NormGradient, target: Target) {
        let (input, depth) = (self.input, self.input.depth());
        let Source { values, channels, .. } = input.sources[index];
        let first: usize = input.sources[..index].iter().map(|source| padded(source.channels)).sum();
        let stride = padded(channels);
        assert!(target.values.len() == values.len() && norm.slope.len() == depth && norm.offset.len() == depth);
        let (pixels, out) = (values.len() / stride, Disjoint::new(target.values));
        let (size, count) = blocks(pixels);
        // SAFETY: the lengths are checked, an engine's instructions exist, and a task is one block.
        dispatch_vector!(engine, V => pool.run(count, &|block, _| unsafe {
            V::compile(#[inline(always)] || {
                for pixel in block * size..pixels.min((block + 1) * size) {
                    for at in (0..stride).step_by(V::LANES) {
                        let vector = |of: &[f32]| of.as_ptr().add(first + at);
                        let value = V::load(values.as_ptr().add(pixel * stride + at));
                        let from_norm = value.mul_add(V::load(vector(norm.slope)), V::load(vector(norm.offset)));
                        // In the padding, the gradient holds the next source's channels.
                        let direct = V::load_first(vector(self.values).add(pixel * depth), channels.saturating_sub(at));
                        let gradient = direct.mul_add(V::load(vector(input.scale)), from_norm);
                        gradient.put(out.at(pixel * stride + at), V::LANES, target.accumulate);
                    }
                }
            })
        }));
    }
}
