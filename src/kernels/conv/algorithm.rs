//! The ways to compute a convolution, and the choice among them.

use serde::{Deserialize, Serialize};

/// How a convolution is computed. All but the direct algorithm need a 3x3 kernel and a stride of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    Direct,
    /// F(2x2, 3x3), which has 4/9 of the multiplies and 16/9 of the weights.
    Winograd2,
    /// F(4x4, 3x3), which has a quarter of the multiplies and four times the weights.
    Winograd4,
    /// An upsample-conv, which takes three products along each axis of the map before it is upsampled. It has a quarter
    /// of the multiplies and no more weights, so it pays at any size.
    UpsampleConv,
}

/// The square tiles of this side that cover a map.
pub fn tile_count([height, width]: [usize; 2], side: usize) -> usize {
    height.div_ceil(side) * width.div_ceil(side)
}

impl Algorithm {
    /// The best algorithm for a layer with an output of this `size` and this many `weights`.
    pub fn choose(kernel: [usize; 2], stride: [usize; 2], size: [usize; 2], weights: usize) -> Self {
        // Winograd trades multiplies for weights, which pays only if each weight that comes from memory serves at
        // least this many tiles.
        const MIN_TILES: usize = 12;
        // Layers of more than 4 million weights hold most of a large model, and F(4x4) in all of them would double its
        // packed size. So they need 48 tiles for it.
        const LARGE_LAYER_WEIGHTS: usize = 1 << 22;
        let min_4x4_tiles = if weights > LARGE_LAYER_WEIGHTS { 4 * MIN_TILES } else { MIN_TILES };
        match (kernel, stride) {
            ([3, 3], [1, 1]) if tile_count(size, 4) >= min_4x4_tiles => Self::Winograd4,
            ([3, 3], [1, 1]) if tile_count(size, 2) >= MIN_TILES => Self::Winograd2,
            _ => Self::Direct,
        }
    }

    /// The matrix products for each panel, which are one for each tap or for each Winograd point.
    #[inline(always)]
    pub(super) fn products(self, taps: usize) -> usize {
        match self {
            Self::Direct | Self::UpsampleConv => taps,
            Self::Winograd2 => 16,
            Self::Winograd4 => 36,
        }
    }
}
