//! What a kernel does to its input as it reads it: concatenate, normalise, activate, upsample.

use super::buffer::{map_len, padded};
use super::simd::{Accuracy, Vector};

/// One of the feature maps that are concatenated along their channels.
#[derive(Clone, Copy)]
pub struct InputMap<'a> {
    pub values: &'a [f32],
    pub channels: usize,
    /// Statistics as [`compute_moments`](super::compute_moments) lays them out; empty unless a norm reads them.
    pub moments: &'a [f32],
}

/// A feature map that is computed as it is read: `silu(sources * scale + shift)`, upsampled.
///
/// Its channels are the sources' padded channels, one source after another.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub sources: &'a [InputMap<'a>],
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

    /// The height and width before upsampling.
    pub(super) fn source_size(&self) -> [usize; 2] {
        if self.upsample { self.size.map(|side| side.div_ceil(2)) } else { self.size }
    }

    /// The height and width after an optional 2x2 average pool.
    pub(super) fn pooled_size(&self, average: bool) -> [usize; 2] {
        if average { self.size.map(|side| side / 2) } else { self.size }
    }

    pub(super) fn before_upsampling(&self) -> Self {
        Self { size: self.source_size(), upsample: false, ..*self }
    }

    /// Asserts the lengths that the unsafe methods rely on.
    pub(super) fn check(&self) {
        for source in self.sources {
            assert_eq!(source.values.len(), map_len(self.source_size(), source.channels));
        }
        assert_eq!(self.scale.len(), self.depth());
        assert_eq!(self.shift.len(), self.depth());
    }

    /// [`Self::check`], and that the sources have these channel counts.
    pub(super) fn check_channels(&self, channels: &[usize]) {
        self.check();
        assert!(self.sources.iter().map(|source| &source.channels).eq(channels));
    }

    /// The index of the sources' pixel at a position, or `None` outside the map. A position above or to the left of the
    /// map is given as a negative number that has wrapped around.
    #[inline(always)]
    pub(super) fn pixel(&self, y: usize, x: usize) -> Option<usize> {
        let shift = usize::from(self.upsample);
        let source_width = (self.size[1] + shift) >> shift;
        (y < self.size[0] && x < self.size[1]).then(|| (y >> shift) * source_width + (x >> shift))
    }

    /// Calls `consume(channel, values)` for each vector of channels, with its values at `N` pixels. A missing pixel is
    /// zero, as a convolution's padding is. `accuracy` is that of the SiLU, and after it each channel is multiplied by
    /// its balancing factor if there are `factors`.
    ///
    /// # Safety
    /// The CPU supports `V`, [`Self::check`] has passed, the pixels come from [`Self::pixel`], and `factors` has a
    /// value for each padded channel.
    #[inline(always)]
    pub(super) unsafe fn read<V: Vector, const N: usize>(
        &self,
        pixels: [Option<usize>; N],
        accuracy: Accuracy,
        factors: Option<&[f32]>,
        mut consume: impl FnMut(usize, [V; N]),
    ) {
        let mut channel = 0;
        for source in self.sources {
            for at in (0..padded(source.channels)).step_by(V::LANES) {
                let reader = self.source_reader::<V>(source, at, channel);
                let mut values = [V::splat(0.0); N];
                for index in 0..N {
                    values[index] = reader.read(pixels[index], accuracy);
                }
                if let Some(factors) = factors {
                    let factor = V::load(factors.as_ptr().add(channel));
                    for index in 0..N {
                        values[index] = values[index] * factor;
                    }
                }
                consume(channel, values);
                channel += V::LANES;
            }
        }
    }

    /// A reader of the vector of padded channels that starts at `channel`.
    ///
    /// # Safety
    /// The CPU supports `V`, [`Self::check`] has passed, and `channel` is a multiple of `V::LANES`.
    #[inline(always)]
    pub(super) unsafe fn reader<V: Vector>(&self, channel: usize) -> ChannelReader<V> {
        let mut source = 0;
        let mut at = channel;
        while at >= padded(self.sources[source].channels) {
            at -= padded(self.sources[source].channels);
            source += 1;
        }
        self.source_reader(&self.sources[source], at, channel)
    }

    /// A reader of the vector that starts at channel `at` of `source`, which is `channel` of the whole input.
    ///
    /// # Safety
    /// The CPU supports `V`, and [`Self::check`] has passed. `at` and `channel` are multiples of `V::LANES`, below the
    /// padded channels of the source and of the input.
    #[inline(always)]
    unsafe fn source_reader<V: Vector>(&self, source: &InputMap, at: usize, channel: usize) -> ChannelReader<V> {
        ChannelReader {
            // A map with no pixels has no channels to point to.
            start: source.values.as_ptr().wrapping_add(at),
            stride: padded(source.channels),
            scale: V::load(self.scale.as_ptr().add(channel)),
            shift: V::load(self.shift.as_ptr().add(channel)),
            silu: self.silu,
        }
    }
}

/// Reads one vector of an [`Input`]'s channels, at any pixel.
pub(super) struct ChannelReader<V> {
    start: *const f32,
    stride: usize,
    scale: V,
    shift: V,
    silu: bool,
}

impl<V: Vector> ChannelReader<V> {
    /// # Safety
    /// The input that this came from is still borrowed, and `pixel` comes from its [`Input::pixel`].
    #[inline(always)]
    pub unsafe fn read(&self, pixel: Option<usize>, accuracy: Accuracy) -> V {
        let Some(pixel) = pixel else { return V::splat(0.0) };
        let value = V::load(self.start.add(pixel * self.stride)).mul_add(self.scale, self.shift);
        if self.silu { value.silu(accuracy) } else { value }
    }
}
