//! Group normalisation, as statistics that an epilogue gathers and an affine map that a prologue applies.

use std::ops::Range;

use super::buffer::padded;
use super::dispatch::dispatch_vector;
use super::engine::Engine;
use super::pointer::SharedMut;
use super::pool::Pool;
use super::prologue::InputMap;
use super::simd::Vector;
use super::split::part_range;

/// Statistics are stored as `[block of pixels][row][padded channel]`. The rows are the count, the mean, and the sum of
/// squared deviations from the mean.
pub const MOMENT_ROWS: usize = 3;

/// The pixels in each block of [`compute_moments`].
const BLOCK_PIXELS: usize = 256;

/// Running statistics of a vector of channels.
pub struct Moments<V> {
    count: usize,
    /// The first value. Summing deviations from it keeps the variance accurate when the mean is large.
    pivot: V,
    sum: V,
    squares: V,
}

impl<V: Vector> Moments<V> {
    /// # Safety
    /// The CPU supports `V`.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        let zero = V::splat(0.0);
        Self { count: 0, pivot: zero, sum: zero, squares: zero }
    }

    #[inline(always)]
    pub fn add(&mut self, value: V) {
        if self.count == 0 {
            self.pivot = value;
        }
        let deviation = value - self.pivot;
        self.count += 1;
        self.sum = self.sum + deviation;
        self.squares = deviation.mul_add(deviation, self.squares);
    }

    /// # Safety
    /// `to` holds the statistics of more than `block` blocks, with rows of `stride` floats. `channel` starts a vector
    /// within a row, and no other thread accesses those channels of the block.
    #[inline(always)]
    pub unsafe fn store(self, to: SharedMut, block: usize, stride: usize, channel: usize) {
        let count = V::splat(self.count as f32);
        let offset = self.sum / count;
        let rows = [count, self.pivot + offset, self.squares - offset * self.sum];
        for row in 0..MOMENT_ROWS {
            rows[row].store(to.at((block * MOMENT_ROWS + row) * stride + channel));
        }
    }
}

/// The length of the statistics that [`compute_moments`] writes.
pub fn moments_len(pixels: usize, channels: usize) -> usize {
    pixels.div_ceil(BLOCK_PIXELS) * MOMENT_ROWS * padded(channels)
}

/// Gathers the statistics of a feature map that no convolution's epilogue has gathered them for.
pub fn compute_moments(engine: Engine, pool: &mut Pool, values: &[f32], channels: usize, moments: &mut [f32]) {
    let stride = padded(channels);
    let pixels = values.len() / stride;
    assert_eq!(moments.len(), moments_len(pixels, channels));
    let moments = SharedMut::new(moments);
    // SAFETY: the CPU supports `V`, and the loads stay within the whole pixels of `values`. `moments` is asserted to
    // have a block for each task, and a task writes only its own.
    dispatch_vector!(engine, V => unsafe {
        pool.run(pixels.div_ceil(BLOCK_PIXELS), &|block, _| V::with_features(#[inline(always)] || {
            for channel in (0..stride).step_by(V::LANES) {
                let mut running = Moments::<V>::new();
                for pixel in part_range(block, BLOCK_PIXELS, pixels) {
                    running.add(V::load(values.as_ptr().add(pixel * stride + channel)));
                }
                running.store(moments, block, stride, channel);
            }
        }));
    });
}

/// Sets `scale` and `shift` so that they give each group of the concatenated sources zero mean and unit variance.
pub fn group_norm_affine(sources: &[InputMap], groups: usize, epsilon: f32, scale: &mut [f32], shift: &mut [f32]) {
    let group_size = sources.iter().map(|source| source.channels).sum::<usize>() / groups;
    for group in 0..groups {
        let mut sums = GroupSums::default();
        for span in group_spans(sources, group, group_size) {
            sums.add(&span);
        }
        let mean = sums.values / sums.count;
        let variance = (sums.squares / sums.count - mean * mean).abs();
        let inverse_std = 1.0 / (variance + f64::from(epsilon)).sqrt();
        for span in group_spans(sources, group, group_size) {
            scale[span.input_channels()].fill(inverse_std as f32);
            shift[span.input_channels()].fill((-mean * inverse_std) as f32);
        }
    }
}

/// Sums over one group. They are in `f64`, because the variance is their difference.
#[derive(Default)]
struct GroupSums {
    count: f64,
    values: f64,
    squares: f64,
}

impl GroupSums {
    fn add(&mut self, span: &GroupSpan) {
        let stride = padded(span.source.channels);
        for block in span.source.moments.chunks_exact(MOMENT_ROWS * stride) {
            let pixels = f64::from(block[0]);
            let means = &block[stride..][span.channels.clone()];
            let squared_deviations = &block[2 * stride..][span.channels.clone()];
            let mut mean_sum = 0.0;
            let mut square_sum = 0.0;
            for (&mean, &squared_deviation) in means.iter().zip(squared_deviations) {
                mean_sum += f64::from(mean);
                square_sum += f64::from(squared_deviation) + pixels * f64::from(mean).powi(2);
            }
            self.count += pixels * means.len() as f64;
            self.values += pixels * mean_sum;
            self.squares += square_sum;
        }
    }
}

/// The part of a group that lies in one source. A group may straddle two sources.
pub(super) struct GroupSpan<'a> {
    source: &'a InputMap<'a>,
    /// The channels within the source.
    channels: Range<usize>,
    /// Where the source starts among the input's padded channels.
    padded_start: usize,
}

impl GroupSpan<'_> {
    /// The same channels among the input's padded ones.
    pub fn input_channels(&self) -> Range<usize> {
        self.padded_start + self.channels.start..self.padded_start + self.channels.end
    }
}

pub(super) fn group_spans<'a>(
    sources: &'a [InputMap<'a>],
    group: usize,
    group_size: usize,
) -> impl Iterator<Item = GroupSpan<'a>> {
    let first = group * group_size;
    let mut start = 0;
    let mut padded_start = 0;
    sources.iter().filter_map(move |source| {
        let channels = first.saturating_sub(start)..(first + group_size).saturating_sub(start).min(source.channels);
        let span = (!channels.is_empty()).then_some(GroupSpan { source, channels, padded_start });
        start += source.channels;
        padded_start += padded(source.channels);
        span
    })
}
