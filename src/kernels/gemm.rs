//! The matrix kernel that every convolution and attention runs on.
//!
//! It keeps a register tile of `TILE_ROWS` rows by two registers of sums, and goes through the whole depth for each.

use super::buffer::CACHE_LINE;
use super::layout::Word;
use super::pointer::Strided;
use super::simd::{Arithmetic, LHS_WORDS, Vector};

const MAX_TILE_ROWS: usize = 8;
/// The height of the tiles for the rows that are left over.
const SHORT_TILE_ROWS: usize = 4;
const CACHE_LINE_BYTES: usize = 4 * CACHE_LINE;

/// Where a [`Gemm`] prefetches next, and how many bytes it advances each time.
struct Prefetch {
    address: *const u8,
    stride: usize,
}

/// `out[row] (+)= lhs[row] · panel`, for one panel of columns.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub rows: usize,
    /// The values in each row.
    pub depth: usize,
    pub panel: *const Word,
    pub out: Strided,
    /// Whether to add to `out` instead of overwriting it.
    pub accumulate: bool,
    /// Whether to prefetch the panel that follows this one in memory. Weights are packed in the order that they are
    /// used in, so the next panel then streams in from memory while this one is multiplied.
    pub prefetch_next_panel: bool,
}

impl Gemm {
    /// # Safety
    /// - The CPU supports `A`, and `depth` values fill a multiple of [`LHS_WORDS`] words.
    /// - For each `row` below `rows`, `lhs(row)` is readable for those words, and in a scaled encoding for a scale
    ///   after them.
    /// - `panel` is readable for `A::LAYOUT.panel_len(depth)` words.
    /// - Each of the first `rows` rows of `out` is readable and writable for `A::LAYOUT.panel` floats.
    #[inline(always)]
    pub unsafe fn run<A: Arithmetic>(self, lhs: impl Fn(usize) -> *const Word) {
        let tile_rows = A::Vector::TILE_ROWS;
        let passes = self.rows.div_ceil(tile_rows);
        let panel_bytes = 4 * A::LAYOUT.panel_len(self.depth);
        // Each pass over this panel prefetches an equal share of the next one, so that memory is kept evenly busy.
        // A single pass prefetches every line, because leaving every other one to the hardware costs a third more time.
        let mut prefetch = Prefetch {
            address: self.panel.cast::<u8>().wrapping_add(panel_bytes),
            stride: CACHE_LINE_BYTES.div_ceil(passes.max(1)),
        };
        // Two short tiles waste less than a whole one and a short one that is half empty.
        let mut whole_tiles = self.rows / tile_rows;
        if whole_tiles > 0 && self.rows % tile_rows == 2 && tile_rows + 2 == 2 * SHORT_TILE_ROWS {
            whole_tiles -= 1;
        }
        let mut rows = [self.panel; MAX_TILE_ROWS];
        for tile in 0..whole_tiles {
            for row in 0..tile_rows {
                rows[row] = lhs(tile * tile_rows + row);
            }
            self.tile::<A>(tile_rows, &rows, tile_rows, self.out.row(tile * tile_rows), &mut prefetch);
        }
        let mut first = whole_tiles * tile_rows;
        while first < self.rows {
            let count = (self.rows - first).min(SHORT_TILE_ROWS);
            for row in 0..SHORT_TILE_ROWS {
                // A partial tile repeats its last row, and does not store the repeats.
                rows[row] = lhs(first + row.min(count - 1));
            }
            match count {
                1 => self.tile::<A>(1, &rows, count, self.out.row(first), &mut prefetch),
                _ => self.tile::<A>(SHORT_TILE_ROWS, &rows, count, self.out.row(first), &mut prefetch),
            }
            first += count;
        }
    }

    /// Computes a register tile of `height` rows and stores the first `count`. `height` is a constant at each call, so
    /// the loops over it unroll.
    ///
    /// # Safety
    /// As for [`Self::run`], with the first `height` of `rows` as the rows, and `count` rows of output from `out` on.
    #[inline(always)]
    unsafe fn tile<A: Arithmetic>(
        self,
        height: usize,
        rows: &[*const Word; MAX_TILE_ROWS],
        count: usize,
        out: *mut f32,
        prefetch: &mut Prefetch,
    ) {
        let lanes = A::Vector::LANES;
        let words = A::ENCODING.words(self.depth);
        let column_scales = self.panel.add(A::LAYOUT.values_len(self.depth));
        // This many words of the panel go with one group of a row.
        let group_len = A::LAYOUT.values_len(CACHE_LINE) * LHS_WORDS / A::ENCODING.words(CACHE_LINE);
        let mut rhs = self.panel;
        let mut word = 0;
        while word < words {
            let accumulate = self.accumulate || word > 0;
            let run_end = words.min(word.saturating_add(A::RUN_WORDS));
            let mut sums = [[A::Vector::splat(0.0); 2]; MAX_TILE_ROWS];
            while word < run_end {
                let mut lhs = [A::load_lhs(rows[0].add(word)); MAX_TILE_ROWS];
                for row in 1..height {
                    lhs[row] = A::load_lhs(rows[row].add(word));
                }
                // The step is a const parameter, so a macro unrolls the loop over it.
                macro_rules! steps {
                    ($($step:literal)*) => {$(
                        if $step < A::STEPS {
                            let columns = [A::load_rhs::<$step>(rhs, 0), A::load_rhs::<$step>(rhs, 1)];
                            // There are two prefetches for every two cache lines that are read from this panel.
                            let starts_two_lines = ($step * lanes) % CACHE_LINE == 0 && 2 * $step * lanes < group_len;
                            if self.prefetch_next_panel && starts_two_lines {
                                A::Vector::prefetch(prefetch.address);
                                A::Vector::prefetch(prefetch.address.wrapping_add(prefetch.stride));
                                prefetch.address = prefetch.address.wrapping_add(2 * prefetch.stride);
                            }
                            for row in 0..height {
                                sums[row] = A::accumulate_row::<$step>(sums[row], lhs[row], columns);
                            }
                        }
                    )*};
                }
                steps!(0 1 2 3 4 5 6 7);
                word += LHS_WORDS;
                rhs = rhs.add(group_len);
            }
            macro_rules! store_rows {
                ($($row:literal)*) => {$(
                    if $row < height && $row < count {
                        let out = out.add($row * self.out.stride);
                        store_row::<A>(sums[$row], rows[$row].add(words), column_scales, out, accumulate);
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5 6 7);
        }
    }
}

/// `out[i][j] = Σ lhs[depth][i] · rhs[depth][j]`, for two panels. Here a step of the arithmetic picks a row of the
/// tile, and not a term of the sum.
///
/// # Safety
/// The CPU supports `A`, which has a 32-bit or a 16-bit encoding, and `depth` is even. `lhs` and `rhs` are readable for
/// `A::LAYOUT.panel_len(depth)` words, and `out` is readable and writable for `A::LAYOUT.panel` squared floats.
#[inline(always)]
pub unsafe fn outer_product<A: Arithmetic>(lhs: *const Word, rhs: *const Word, depth: usize, out: *mut f32) {
    let lanes = A::Vector::LANES;
    let width = A::LAYOUT.panel;
    let height = A::Vector::TILE_ROWS / LHS_WORDS * LHS_WORDS;
    let words = A::ENCODING.words(depth) * width;
    for first in (0..width).step_by(height) {
        // The passes take turns to prefetch the panels that follow `lhs` and `rhs`.
        let pass = first / height;
        let prefetched = if pass.is_multiple_of(2) { lhs } else { rhs };
        let prefetched = prefetched.wrapping_add(words + pass / 2 * lanes);
        let mut word = 0;
        while word < words {
            let accumulate = word > 0;
            let run_end = words.min(word.saturating_add(A::RUN_WORDS.saturating_mul(width)));
            let mut sums = [[A::Vector::splat(0.0); 2]; MAX_TILE_ROWS];
            while word < run_end {
                let columns = [A::Vector::load(rhs.add(word)), A::Vector::load(rhs.add(word + lanes))];
                A::Vector::prefetch(prefetched.wrapping_add(word).cast());
                macro_rules! rows {
                    ($($row:literal)*) => {$(
                        if $row < height {
                            let values = A::load_lhs(lhs.add(word + (first + $row) / A::STEPS * LHS_WORDS));
                            for half in 0..2 {
                                // With four steps, the tile's second four rows come from the next group.
                                sums[$row][half] = match $row < A::STEPS {
                                    true => A::accumulate::<$row>(sums[$row][half], values, columns[half]),
                                    false => A::accumulate::<{ $row % 4 }>(sums[$row][half], values, columns[half]),
                                };
                            }
                        }
                    )*};
                }
                rows!(0 1 2 3 4 5 6 7);
                word += 2 * lanes;
            }
            macro_rules! store_rows {
                ($($row:literal)*) => {$(
                    if $row < height {
                        let row = first + $row;
                        let row_scale = lhs.wrapping_add(words + row);
                        store_row::<A>(sums[$row], row_scale, rhs.add(words), out.add(row * width), accumulate);
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5 6 7);
        }
    }
}

/// Widens and scales one row of a tile, and stores it or adds it to `out`.
///
/// # Safety
/// The CPU supports `A`, and `out` is readable and writable for a panel's width. In a scaled encoding, `row_scale` is
/// readable, and `column_scales` points to the part of a panel that follows its values.
#[inline(always)]
unsafe fn store_row<A: Arithmetic>(
    sums: [A::Vector; 2],
    row_scale: *const f32,
    column_scales: *const f32,
    out: *mut f32,
    accumulate: bool,
) {
    for part in 0..2 * A::WIDENS_TO {
        let column = part * A::Vector::LANES;
        let mut value = A::widen(sums[part / A::WIDENS_TO], part % A::WIDENS_TO);
        if A::HAS_ZERO_POINT {
            value = value - A::Vector::load(column_scales.add(A::LAYOUT.panel + column));
        }
        if A::ENCODING.is_scaled() {
            value = value * (A::Vector::load(column_scales.add(column)) * A::Vector::splat(*row_scale));
        }
        if accumulate {
            value = value + A::Vector::load(out.add(column));
        }
        value.store(out.add(column));
    }
}
