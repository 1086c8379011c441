//! An adapter as a low-rank branch beside a layer, whose own packed weights stay as they are.
//!
//! The layer computes `gains · (W x) + up (down x)`. The branch reads the rows that are already encoded for the layer:
//! `down` is a few more panels, in the layer's own algorithm. Their sums are encoded in turn, as *hidden* rows with the
//! rank as their depth, and each output panel adds the product of those with its panel of `up`.
//!
//! `up` mixes only channels, so it commutes with Winograd's output transform. It is applied to the points, and the
//! branch need not know the algorithm.

use std::ops::Range;

use super::filters::Filters;
use crate::kernels::buffer::{AlignedBuffer, padded};
use crate::kernels::encode::encode_row;
use crate::kernels::gemm::Gemm;
use crate::kernels::layout::{Layout, Word};
use crate::kernels::pointer::Strided;
use crate::kernels::simd::{Arithmetic, LHS_WORDS, Vector};

/// Only [`Branch::pack`] makes one, so its lengths fit its filters and its layout.
pub struct Branch {
    /// Those of the layer that it was packed for.
    pub(super) filters: Filters,
    /// That of the layer's products.
    pub(super) layout: Layout,
    /// The rank, with its padding.
    pub(super) depth: usize,
    /// The panels of `down`, and from `up_start` on those of `up`.
    pub(super) words: AlignedBuffer,
    pub(super) up_start: usize,
    /// One for each column of each output panel.
    pub(super) gains: Option<Vec<f32>>,
}

/// A layer's packed weights, and any branch beside them.
#[derive(Clone, Copy)]
pub struct PackedFilters<'a> {
    pub words: &'a [Word],
    pub branch: Option<&'a Branch>,
}

impl<'a> PackedFilters<'a> {
    pub fn plain(words: &'a [Word]) -> Self {
        Self { words, branch: None }
    }
}

/// One block's values between `down` and `up`. It has a row for each row of a panel's sums.
#[derive(Clone, Copy)]
pub(super) struct Hidden {
    pub rows: usize,
    values: Strided,
    encoded: Strided,
}

impl Branch {
    pub(super) fn down_panels(&self) -> usize {
        self.depth.div_ceil(self.layout.panel)
    }

    /// The floats from one hidden row to the next.
    fn values_stride(&self) -> usize {
        self.down_panels() * self.layout.panel
    }

    /// A row is followed by its scale. The rows are short and every panel reads them, so they get no whole line for it.
    fn encoded_stride(&self) -> usize {
        self.layout.encoding.words(self.depth) + LHS_WORDS
    }

    /// The floats that a [`Hidden`] of this many rows takes.
    pub(super) fn hidden_len(&self, rows: usize) -> usize {
        padded(rows * (self.values_stride() + self.encoded_stride()))
    }

    /// The hidden rows in the [`Self::hidden_len`] floats from `start` on.
    pub(super) fn hidden(&self, start: *mut f32, rows: usize) -> Hidden {
        let values = Strided { start, stride: self.values_stride() };
        let encoded = Strided { start: start.wrapping_add(rows * values.stride), stride: self.encoded_stride() };
        Hidden { rows, values, encoded }
    }

    /// Copies the sums of one of `down`'s panels to their columns of the hidden rows.
    ///
    /// # Safety
    /// `hidden` is this branch's and is writable, `panel` is below [`Self::down_panels`], and no other thread accesses
    /// its columns. `sums` is readable for a panel's width for each hidden row.
    pub(super) unsafe fn keep_down<A: Arithmetic>(&self, hidden: Hidden, panel: usize, sums: *const f32) {
        let width = A::LAYOUT.panel;
        for row in 0..hidden.rows {
            hidden.values.row(row).add(panel * width).copy_from_nonoverlapping(sums.add(row * width), width);
        }
    }

    /// Encodes these hidden rows, once all of `down`'s panels have been kept.
    ///
    /// # Safety
    /// The CPU supports `A`, whose layout is the branch's. `hidden` is this branch's and is writable, `rows` lie
    /// within it, and no other thread accesses them.
    pub(super) unsafe fn encode<A: Arithmetic>(&self, hidden: Hidden, rows: Range<usize>) {
        A::with_features(
            #[inline(always)]
            || {
                for row in rows {
                    encode_row::<A>(hidden.values.row(row), self.depth, hidden.encoded.row(row));
                }
            },
        );
    }

    /// Turns the layer's own sums for an output panel into the adapted ones.
    ///
    /// # Safety
    /// The CPU supports `A`, whose layout is the branch's, and `panel` is one of the layer's. `hidden` is this branch's,
    /// and no thread is writing it. `sums` is readable and writable for a panel's width for each hidden row.
    // One copy serves all the algorithms, whose loops then stay as they are without a branch.
    #[inline(never)]
    pub(super) unsafe fn add_up<A: Arithmetic>(&self, hidden: Hidden, panel: usize, sums: *mut f32) {
        let width = A::LAYOUT.panel;
        let sums = Strided { start: sums, stride: width };
        let gemm = Gemm {
            rows: hidden.rows,
            depth: self.depth,
            panel: self.words.as_ptr().add(self.up_start + panel * A::LAYOUT.panel_len(self.depth)),
            out: sums,
            accumulate: true,
            prefetch_next_panel: false,
        };
        A::with_features(
            #[inline(always)]
            || {
                if let Some(gains) = &self.gains {
                    scale_columns::<A::Vector>(sums, hidden.rows, &gains[panel * width..][..width]);
                }
                gemm.run::<A>(
                    #[inline(always)]
                    |row| hidden.encoded.row(row),
                );
            },
        );
    }
}

/// # Safety
/// The CPU supports `V`, `gains` are whole vectors, and each of the first `rows` of `sums` is readable and writable for
/// as many floats.
#[inline(always)]
unsafe fn scale_columns<V: Vector>(sums: Strided, rows: usize, gains: &[f32]) {
    for column in (0..gains.len()).step_by(V::LANES) {
        let gain = V::load(gains.as_ptr().add(column));
        for row in 0..rows {
            let sum = sums.row(row).add(column);
            (V::load(sum) * gain).store(sum);
        }
    }
}
