//! What a kernel does to its input as it reads it: concatenate, normalise, activate, upsample.

use super::buffer::padded;
use super::vector::Vector;

/// One of the feature maps that are joined along their channels.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub values: &'a [f32],
    pub channels: usize,
    /// Statistics as [`measure`](super::measure) lays them out; empty unless a norm reads them.
    pub moments: &'a [f32],
}

/// A feature map that is computed as it is read: `silu(sources * scale + shift)`, upsampled.
///
/// Its channels are the sources' padded channels, one source after another.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub sources: &'a [Source<'a>],
    /// Height and width, after upsampling.
    pub size: [usize; 2],
    /// Whether each source pixel stands for a square of four.
    pub upsample: bool,
    pub scale: &'a [f32],
    pub shift: &'a [f32],
    pub silu: bool,
}

impl Input<'_> {
    /// The number of channels, with their padding.
    pub(super) fn depth(&self) -> usize {
        self.sources.iter().map(|source| padded(source.channels)).sum()
    }

    pub(super) fn source_size(&self) -> [usize; 2] {
        self.size.map(|side| side.div_ceil(1 + usize::from(self.upsample)))
    }

    pub(super) fn check(&self) {
        let [height, width] = self.source_size();
        assert!(self.sources.iter().all(|source| source.values.len() == height * width * padded(source.channels)));
        assert!(self.scale.len() == self.depth() && self.shift.len() == self.depth());
    }

    /// The sources' pixel at a position, or `None` outside the map. Positions above or to the left
    /// of the map have wrapped around.
    #[inline(always)]
    pub(super) fn pixel(&self, y: usize, x: usize) -> Option<usize> {
        let halve = usize::from(self.upsample);
        (y < self.size[0] && x < self.size[1]).then(|| (y >> halve) * ((self.size[1] + halve) >> halve) + (x >> halve))
    }

    /// Calls `take(channel, values)` for each vector of channels, with its values at `N` pixels.
    /// A missing pixel is zero, as a convolution's padding is. For a scaled product, `factors` is what
    /// each channel is then multiplied by, and a rough SiLU is enough.
    ///
    /// # Safety
    /// [`Self::check`] has passed, the pixels come from [`Self::pixel`], and there is a factor for each channel.
    #[inline(always)]
    pub(super) unsafe fn read<V: Vector, const N: usize>(
        &self,
        pixels: [Option<usize>; N],
        factors: Option<&[f32]>,
        mut take: impl FnMut(usize, [V; N]),
    ) {
        let mut channel = 0;
        for source in self.sources {
            for at in (0..padded(source.channels)).step_by(V::LANES) {
                let (lane, mut values) = (self.lane_of::<V>(source, at, channel), [V::splat(0.0); N]);
                for index in 0..N {
                    values[index] = lane.at(pixels[index], factors.is_some());
                }
                if let Some(factors) = factors {
                    let factor = V::load(factors.as_ptr().add(channel));
                    for index in 0..N {
                        values[index] = values[index] * factor;
                    }
                }
                take(channel, values);
                channel += V::LANES;
            }
        }
    }

    /// The vector of padded channels that starts at `channel`.
    #[inline(always)]
    pub(super) unsafe fn lane<V: Vector>(&self, channel: usize) -> Lane<V> {
        let (mut source, mut at) = (0, channel);
        while at >= padded(self.sources[source].channels) {
            at -= padded(self.sources[source].channels);
            source += 1;
        }
        self.lane_of(&self.sources[source], at, channel)
    }

    #[inline(always)]
    unsafe fn lane_of<V: Vector>(&self, source: &Source, at: usize, channel: usize) -> Lane<V> {
        Lane {
            start: source.values.as_ptr().add(at),
            stride: padded(source.channels),
            scale: V::load(self.scale.as_ptr().add(channel)),
            shift: V::load(self.shift.as_ptr().add(channel)),
            silu: self.silu,
        }
    }
}

/// One vector of an [`Input`]'s channels.
pub(super) struct Lane<V> {
    start: *const f32,
    stride: usize,
    scale: V,
    shift: V,
    silu: bool,
}

impl<V: Vector> Lane<V> {
    #[inline(always)]
    pub unsafe fn at(&self, pixel: Option<usize>, rough: bool) -> V {
        let Some(pixel) = pixel else { return V::splat(0.0) };
        let value = V::load(self.start.add(pixel * self.stride)).mul_add(self.scale, self.shift);
        if self.silu { value.silu(rough) } else { value }
    }
}
