//! Blocks of output pixels, and what a convolution algorithm does with one.

use std::ops::Range;

use super::branch::{Branch, Hidden};
use super::epilogue::Epilogue;
use super::layer::Conv;
use crate::kernels::buffer::padded;
use crate::kernels::engine::Engine;
use crate::kernels::layout::Word;
use crate::kernels::prologue::Input;
use crate::kernels::simd::Arithmetic;

/// A rectangle of output pixels.
#[derive(Clone, Copy)]
pub struct Block {
    pub index: usize,
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

impl Block {
    /// The indices of its pixels in a map of this width, row by row.
    #[inline(always)]
    pub fn pixels(self, map_width: usize) -> impl Iterator<Item = usize> {
        let starts = (0..self.height).map(move |y| (self.top + y) * map_width + self.left);
        starts.flat_map(move |start| start..start + self.width)
    }
}

/// How a layer is cut into blocks, and the scratch memory that one block needs.
///
/// It never depends on the number of threads. A norm's statistics are summed by block, so that would change the result.
#[derive(Clone, Copy)]
pub struct Blocking {
    /// The size of a whole block. Those at the bottom and at the right may be smaller.
    pub height: usize,
    pub width: usize,
    /// The words of a block's encoded rows.
    pub rows_len: usize,
    /// The rows of sums that a whole block has for each panel.
    pub sum_rows: usize,
    /// The floats that either phase uses for its intermediate values.
    pub temporary_len: usize,
}

impl Blocking {
    /// The floats that a block keeps from one phase to the next: its rows, and then a branch's hidden ones.
    pub fn kept_len(self, branch: Option<&Branch>) -> usize {
        padded(self.rows_len) + branch.map_or(0, |branch| branch.hidden_len(self.sum_rows))
    }

    pub fn block_count(self, conv: &Conv) -> usize {
        let [map_height, map_width] = conv.size;
        map_height.div_ceil(self.height) * map_width.div_ceil(self.width)
    }

    pub fn block(self, conv: &Conv, index: usize) -> Block {
        let [map_height, map_width] = conv.size;
        let blocks_across = map_width.div_ceil(self.width);
        let top = index / blocks_across * self.height;
        let left = index % blocks_across * self.width;
        Block { index, top, left, height: self.height.min(map_height - top), width: self.width.min(map_width - left) }
    }
}

/// The arguments of one run of a layer. Only [`Conv::run`] makes them, after it has checked that they fit each other.
pub struct ConvArgs<'a> {
    pub conv: &'a Conv,
    pub input: &'a Input<'a>,
    /// The balancing factor of each padded input channel, unless they are all 1.
    pub factors: Option<&'a [f32]>,
    pub epilogue: Epilogue<'a>,
    /// The number of input channels, with their padding.
    pub depth: usize,
}

/// The memory that a thread uses for a block, with the lengths of its [`Blocking`].
#[derive(Clone, Copy)]
pub struct BlockScratch {
    /// The encoded rows. Threads that share a block share these.
    pub rows: *mut Word,
    /// This is always private to the thread.
    pub temporary: *mut f32,
}

/// What a panel of weights is multiplied for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// The output channels of panel number `panel`, to which a branch adds from the block's hidden rows.
    Output { panel: usize, branch: Option<(&'a Branch, Hidden)> },
    /// Only its sums, which are left at the start of the temporary memory.
    Sums,
}

impl Purpose<'_> {
    /// The output panel that is written next. Those that give only sums come before the first.
    #[inline(always)]
    pub fn next_output_panel(self) -> usize {
        if let Self::Output { panel, .. } = self { panel } else { 0 }
    }

    /// Has any branch add to the `sums`, and says whether they are to be written.
    ///
    /// # Safety
    /// As for [`Branch::add_up`], if there is a branch.
    #[inline(always)]
    pub unsafe fn complete<A: Arithmetic>(self, sums: *mut f32) -> bool {
        let Self::Output { panel, branch } = self else { return false };
        if let Some((branch, hidden)) = branch {
            branch.add_up::<A>(hidden, panel, sums);
        }
        true
    }
}

/// The two phases of an [`Algorithm`](super::Algorithm).
///
/// # Safety
/// An implementor's phases stay within the scratch lengths that its [`Self::blocking`] gives. `prepare` writes only the
/// rows of its own units, and `multiply` only reads the rows and writes the output of its own block and panel. Its sums
/// start the temporary memory, as [`Self::sum_rows`] rows of a panel's width, and no block has more than its blocking.
pub unsafe trait BlockKernel {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking;

    /// The number of parts of a block that can be prepared independently, which are input pixels or tiles.
    fn unit_count(conv: &Conv, block: Block) -> usize;

    /// The rows of sums that a block has for each panel, which are for output pixels or for the points of tiles.
    fn sum_rows(block: Block) -> usize;

    /// Encodes the rows of these `units` of a block.
    ///
    /// # Safety
    /// The CPU supports `A`, and the layer's algorithm is this one. `block` and the lengths of `scratch` come from
    /// [`Self::blocking`] in `A::LAYOUT`. `units` lie below [`Self::unit_count`], and no other thread accesses their
    /// rows.
    unsafe fn prepare<A: Arithmetic>(args: &ConvArgs, block: Block, units: Range<usize>, scratch: BlockScratch);

    /// Multiplies a block that has been prepared by one panel of weights, and writes the result if that is the purpose.
    ///
    /// # Safety
    /// The CPU supports `A`, and the layer's algorithm is this one. `block` and the lengths of `scratch` come from
    /// [`Self::blocking`] in `A::LAYOUT`. `weights` is readable for the filters' `panel_len`. No thread is writing the
    /// rows, and no other thread has the same block and panel. A branch was packed for this layer in `A::LAYOUT`, and its
    /// hidden rows are this block's.
    unsafe fn multiply<A: Arithmetic>(
        args: &ConvArgs,
        block: Block,
        purpose: Purpose,
        weights: *const Word,
        scratch: BlockScratch,
    );
}
