//! Sums over a map's pixels that do not depend on the number of threads.
//!
//! The map is cut into blocks by its size alone. Each task sums one block, and the blocks' sums are added in order.

use std::ops::Range;

use crate::kernels::split::part_range;

/// The most blocks that a map is cut into.
pub const BLOCKS: usize = 16;

const MIN_BLOCK_PIXELS: usize = 8;

#[derive(Clone, Copy)]
pub struct PixelBlocks {
    pixels: usize,
    block_size: usize,
}

impl PixelBlocks {
    pub fn new(pixels: usize) -> Self {
        Self { pixels, block_size: pixels.div_ceil(BLOCKS).max(MIN_BLOCK_PIXELS) }
    }

    pub fn count(self) -> usize {
        self.pixels.div_ceil(self.block_size)
    }

    #[inline(always)]
    pub fn pixels(self, block: usize) -> Range<usize> {
        part_range(block, self.block_size, self.pixels)
    }

    /// Adds every block's `len` sums into those of the first block.
    pub fn reduce(self, sums: &mut [f32], len: usize) {
        let (totals, rest) = sums[..self.count() * len].split_at_mut(len);
        for block in rest.chunks_exact(len) {
            totals.iter_mut().zip(block).for_each(|(total, sum)| *total += sum);
        }
    }
}
