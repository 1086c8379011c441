//! The backward halves of the kernels. A map's gradient is stored as the map is.

mod adamw;
mod attention;
mod conv;
mod epilogue;
mod filters;
mod prologue;

pub use adamw::{AdamW, sum_of_squares};
pub use conv::spread_pixels;
pub use epilogue::output_gradient;
pub use prologue::{InputGradient, NormGradient};

/// The most blocks of pixels that a pass over one map is cut into. Their sums are added in order,
/// so no result depends on the number of threads.
pub const BLOCKS: usize = 16;

/// The pixels in each block of a map, and the number of blocks.
fn blocks(pixels: usize) -> (usize, usize) {
    let size = pixels.div_ceil(BLOCKS).max(8);
    (size, pixels.div_ceil(size))
}

/// Adds `count` runs of `len` sums into the first of them.
fn fold_blocks(sums: &mut [f32], count: usize, len: usize) {
    let (total, rest) = sums[..count * len].split_at_mut(len);
    for block in rest.chunks_exact(len) {
        total.iter_mut().zip(block).for_each(|(total, sum)| *total += sum);
    }
}

/// A gradient that a kernel writes.
pub struct Target<'a> {
    pub values: &'a mut [f32],
    /// Whether it already holds what other readers of its map have given.
    pub accumulate: bool,
}
