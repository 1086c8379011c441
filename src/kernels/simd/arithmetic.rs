//! What a matrix product needs from an instruction set at one precision.

use super::vector::Vector;
use crate::kernels::layout::{Encoding, Layout, Word};

/// The words of a row that one [`Arithmetic::Lhs`] covers.
pub const LHS_WORDS: usize = 4;

/// A multiply-accumulate instruction, and the encoding of the operands that it takes.
///
/// The matrix kernel goes through the depth in *groups* of [`LHS_WORDS`] words of each row, and through each group in
/// [`Self::STEPS`] multiply-accumulate steps. Operands and sums are held in `Self::Vector` registers whatever their
/// type, as raw bits (see [`Word`]). They are `f32` again only after [`Self::widen`].
///
/// # Safety
/// Kernels size their buffers by the constants here, and then access them unchecked. An implementor guarantees that:
/// - a CPU with the features that [`Self::with_features`] enables can run every method, and supports `Self::Vector`;
/// - `LAYOUT` keeps its default, and its panel is at most 32 columns wide;
/// - `STEPS` is 4 or 8, and `RUN_WORDS` is a multiple of [`LHS_WORDS`] or the default;
/// - `HAS_ZERO_POINT` is set only with [`Encoding::I8`], whose panels have the correction for it;
/// - no method accesses more memory than its own contract gives it.
///
/// A caller guarantees that the CPU supports the type, which is to say that it has those features.
pub unsafe trait Arithmetic {
    type Vector: Vector;
    /// One group of a row: the words themselves, or their address where a broadcast from memory is free.
    type Lhs: Copy;

    const ENCODING: Encoding;
    /// The multiply-accumulate steps in a group.
    const STEPS: usize = LHS_WORDS;
    /// The `f32` vectors that one register of sums widens to.
    const WIDENS_TO: usize = 1;
    /// The most words of a row that are summed before the sums are widened and added up in `f32`.
    const RUN_WORDS: usize = usize::MAX;
    /// Whether a row's bytes are stored with 128 added, because the instruction takes them unsigned.
    const HAS_ZERO_POINT: bool = false;
    /// A panel is as wide as two registers of sums.
    const LAYOUT: Layout = Layout { encoding: Self::ENCODING, panel: 2 * Self::WIDENS_TO * Self::Vector::LANES };

    /// Runs `work` in a function with this type's target features. Only what is inlined into `work` gets them.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    #[inline(always)]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        Self::Vector::with_features(work)
    }

    /// # Safety
    /// The CPU supports `Self`, and [`LHS_WORDS`] words at `group` stay readable for as long as the result is used.
    unsafe fn load_lhs(group: *const Word) -> Self::Lhs;

    /// The left (`half` is 0) or the right (1) register of a panel's columns, for one step of a group.
    ///
    /// # Safety
    /// The CPU supports `Self`, `group` is a whole group of a panel in `Self::LAYOUT`, `STEP` is below `Self::STEPS`,
    /// and `half` is below 2.
    #[inline(always)]
    unsafe fn load_rhs<const STEP: i32>(group: *const Word, half: usize) -> Self::Vector {
        Self::Vector::load(group.add((2 * STEP as usize + half) * Self::Vector::LANES))
    }

    /// Adds to `sums` the products of `rhs` with the part of `lhs` that belongs to step `STEP`.
    ///
    /// # Safety
    /// The CPU supports `Self`, `STEP` is below `Self::STEPS`, and the group that `lhs` came from is still readable.
    unsafe fn accumulate<const STEP: i32>(sums: Self::Vector, lhs: Self::Lhs, rhs: Self::Vector) -> Self::Vector;

    /// [`Self::accumulate`] for both registers of a row of the tile.
    ///
    /// # Safety
    /// As for [`Self::accumulate`].
    #[inline(always)]
    unsafe fn accumulate_row<const STEP: i32>(
        sums: [Self::Vector; 2],
        lhs: Self::Lhs,
        rhs: [Self::Vector; 2],
    ) -> [Self::Vector; 2] {
        [Self::accumulate::<STEP>(sums[0], lhs, rhs[0]), Self::accumulate::<STEP>(sums[1], lhs, rhs[1])]
    }

    /// One of the `WIDENS_TO` parts of `sums`, converted to `f32`.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    #[inline(always)]
    unsafe fn widen(sums: Self::Vector, _part: usize) -> Self::Vector {
        sums
    }

    /// Stores `values` in the encoding of a row, rounded to nearest.
    ///
    /// # Safety
    /// The CPU supports `Self`, and `to` is writable for `Self::ENCODING.words(Self::Vector::LANES)` words.
    #[inline(always)]
    unsafe fn store_encoded(values: Self::Vector, to: *mut Word) {
        values.store(to);
    }
}
