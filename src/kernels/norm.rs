//! Group normalisation, as statistics that a writer gathers and an affine map that a reader applies.

use super::buffer::{Disjoint, padded};
use super::engine::{Engine, dispatch_vector};
use super::pool::Pool;
use super::prologue::Source;
use super::vector::Vector;

/// Statistics are `[block of pixels][count, mean, sum of squared deviations][padded channel]`.
pub const MOMENT_ROWS: usize = 3;

const MEASURED_PIXELS: usize = 256;

/// Running statistics of a vector of channels.
pub struct Moments<V> {
    count: usize,
    /// The first value. Summing distances from it keeps the variance exact beside a large mean.
    pivot: V,
    sum: V,
    squares: V,
}

impl<V: Vector> Moments<V> {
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
        let distance = value - self.pivot;
        self.count += 1;
        self.sum = self.sum + distance;
        self.squares = distance.mul_add(distance, self.squares);
    }

    /// # Safety
    /// `to` has room for this block, and no other task writes these channels of it.
    #[inline(always)]
    pub unsafe fn store(self, to: Disjoint, block: usize, stride: usize, channel: usize) {
        let count = V::splat(self.count as f32);
        let offset = self.sum / count;
        let rows = [count, self.pivot + offset, self.squares - offset * self.sum];
        for row in 0..MOMENT_ROWS {
            rows[row].store(to.at((block * MOMENT_ROWS + row) * stride + channel));
        }
    }
}

/// The length of the statistics that [`measure`] writes.
pub fn measured_len(pixels: usize, channels: usize) -> usize {
    pixels.div_ceil(MEASURED_PIXELS) * MOMENT_ROWS * padded(channels)
}

/// Gathers the statistics of a feature map whose writer did not.
pub fn measure(engine: Engine, pool: &mut Pool, values: &[f32], channels: usize, moments: &mut [f32]) {
    let stride = padded(channels);
    let pixels = values.len() / stride;
    assert_eq!(moments.len(), measured_len(pixels, channels));
    let moments = Disjoint::new(moments);
    // SAFETY: the engine's instructions exist, and each task writes its own block.
    dispatch_vector!(engine, V => pool.run(pixels.div_ceil(MEASURED_PIXELS), &|block, _| unsafe {
        V::compile(#[inline(always)] || {
            for channel in (0..stride).step_by(V::LANES) {
                let mut running = Moments::<V>::new();
                for pixel in block * MEASURED_PIXELS..pixels.min((block + 1) * MEASURED_PIXELS) {
                    running.add(V::load(values.as_ptr().add(pixel * stride + channel)));
                }
                running.store(moments, block, stride, channel);
            }
        })
    }));
}

/// Sets `scale` and `shift` so that they give each group of the joined sources zero mean and unit
/// variance. A group may straddle two sources.
pub fn group_norm_affine(sources: &[Source], groups: usize, epsilon: f32, scale: &mut [f32], shift: &mut [f32]) {
    let width = sources.iter().map(|source| source.channels).sum::<usize>() / groups;
    for group in 0..groups {
        let (mut count, mut sum, mut squares) = (0.0, 0.0, 0.0);
        for (source, channels, _) in spans(sources, group * width, width) {
            let stride = padded(source.channels);
            for block in source.moments.chunks_exact(MOMENT_ROWS * stride) {
                let pixels = f64::from(block[0]);
                let (means, deviations) = (&block[stride..][channels.clone()], &block[2 * stride..][channels.clone()]);
                let (mut mean_sum, mut square_sum) = (0.0, 0.0);
                for (&mean, &deviation) in means.iter().zip(deviations) {
                    mean_sum += f64::from(mean);
                    square_sum += f64::from(deviation) + pixels * f64::from(mean).powi(2);
                }
                count += pixels * means.len() as f64;
                sum += pixels * mean_sum;
                squares += square_sum;
            }
        }
        let mean = sum / count;
        let factor = 1.0 / ((squares / count - mean * mean).abs() + f64::from(epsilon)).sqrt();
        for (_, channels, offset) in spans(sources, group * width, width) {
            scale[offset..][channels.clone()].fill(factor as f32);
            shift[offset..][channels].fill((-mean * factor) as f32);
        }
    }
}

/// Where `len` joined channels from `first` on lie: a source, its channels, and its padded offset.
pub(super) fn spans<'a>(
    sources: &'a [Source<'a>],
    first: usize,
    len: usize,
) -> impl Iterator<Item = (&'a Source<'a>, std::ops::Range<usize>, usize)> {
    let (mut start, mut offset) = (0, 0);
    sources.iter().filter_map(move |source| {
        let channels = first.saturating_sub(start)..(first + len).saturating_sub(start).min(source.channels);
        let span = (!channels.is_empty()).then_some((source, channels, offset));
        start += source.channels;
        offset += padded(source.channels);
        span
    })
}
