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

    pub(super) fn check(&self) {
        let [height, width] = self.size.map(|side| side.div_ceil(1 + usize::from(self.upsample)));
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
    /// A missing pixel is zero, as a convolution's padding is.
    ///
    /// # Safety
    /// [`Self::check`] has passed, and the pixels come from [`Self::pixel`].
    #[inline(always)]
    pub(super) unsafe fn read<V: Vector, const N: usize>(
        &self,
        pixels: [Option<usize>; N],
        mut take: impl FnMut(usize, [V; N]),
    ) {
        let Self { scale, shift, silu, .. } = *self;
        let mut channel = 0;
        for source in self.sources {
            let stride = padded(source.channels);
            let start = source.values.as_ptr();
            for at in (0..stride).step_by(V::LANES) {
                let (scale, shift) = (V::load(scale.as_ptr().add(channel)), V::load(shift.as_ptr().add(channel)));
                let mut values = [V::splat(0.0); N];
                for index in 0..N {
                    if let Some(pixel) = pixels[index] {
                        let value = V::load(start.add(pixel * stride + at)).mul_add(scale, shift);
                        values[index] = if silu { value.silu() } else { value };
                    }
                }
                take(channel, values);
                channel += V::LANES;
            }
        }
    }
}
