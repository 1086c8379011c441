//! The matrix products under every convolution and attention.

use super::arithmetic::{Arithmetic, LHS_WORDS};
use super::buffer::LINE;
use super::vector::Vector;

const MOST_TILE_ROWS: usize = 8;

/// `out[row] (+)= lhs[row] · panel`, for one panel of columns.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    /// Values in each row, which fill a multiple of [`LHS_WORDS`].
    pub depth: usize,
    pub panel: *const f32,
    pub out: *mut f32,
    pub out_stride: usize,
    pub accumulate: bool,
    /// Whether to fetch the panel that follows this one in memory meanwhile.
    pub prefetches: bool,
}

impl Product {
    /// # Safety
    /// `lhs(row)` is an encoded row of `depth` values, `panel` is in `A::LAYOUT`, and each of
    /// `out`'s rows has room for a panel's width.
    #[inline(always)]
    pub unsafe fn run<A: Arithmetic>(self, lhs: impl Fn(usize) -> *const f32) {
        let tile_rows = A::Vector::TILE_ROWS;
        let passes = self.rows.div_ceil(tile_rows);
        let panel_bytes = 4 * A::LAYOUT.panel_len(self.depth);
        // Each pass fetches its share of the next panel, so that memory is kept evenly busy.
        // A single pass asks for every line: left to the hardware, every other one costs a third more time.
        let mut ahead = Prefetch {
            address: self.panel.cast::<u8>().wrapping_add(panel_bytes),
            stride: 64usize.div_ceil(passes.max(1)),
        };
        let mut first = 0;
        while first < self.rows {
            let count = (self.rows - first).min(tile_rows);
            let mut rows = [self.panel; MOST_TILE_ROWS];
            for row in 0..tile_rows {
                // A ragged tile repeats its last row, and does not store the repeats.
                rows[row] = lhs(first + row.min(count - 1));
            }
            let out = self.out.add(first * self.out_stride);
            match count {
                1 => self.tile::<A>(1, &rows, count, out, &mut ahead),
                2..=4 => self.tile::<A>(4, &rows, count, out, &mut ahead),
                _ => self.tile::<A>(tile_rows, &rows, count, out, &mut ahead),
            }
            first += count;
        }
    }

    /// One register tile. `height` is a constant at each call, so its loops unroll.
    #[inline(always)]
    unsafe fn tile<A: Arithmetic>(
        self,
        height: usize,
        rows: &[*const f32; MOST_TILE_ROWS],
        count: usize,
        out: *mut f32,
        ahead: &mut Prefetch,
    ) {
        let lanes = A::Vector::LANES;
        let words = A::ENCODING.words(self.depth);
        let column_scales = self.panel.add(A::LAYOUT.values_len(self.depth));
        let (mut rhs, group_len) = (self.panel, A::LAYOUT.values_len(LINE) * LHS_WORDS / A::ENCODING.words(LINE));
        let mut word = 0;
        while word < words {
            let accumulate = self.accumulate || word > 0;
            let run_end = words.min(word.saturating_add(A::RUN_WORDS));
            let mut sums = [[A::Vector::splat(0.0); 2]; MOST_TILE_ROWS];
            while word < run_end {
                let mut lhs = [A::load_lhs(rows[0].add(word)); MOST_TILE_ROWS];
                for row in 1..height {
                    lhs[row] = A::load_lhs(rows[row].add(word));
                }
                macro_rules! steps {
                    ($($step:literal)*) => {$(
                        if $step < A::STEPS {
                            let columns = [A::load_rhs::<$step>(rhs, 0), A::load_rhs::<$step>(rhs, 1)];
                            if self.prefetches && ($step * lanes) % 16 == 0 && 2 * $step * lanes < group_len {
                                A::Vector::prefetch(ahead.address);
                                A::Vector::prefetch(ahead.address.wrapping_add(ahead.stride));
                                ahead.address = ahead.address.wrapping_add(2 * ahead.stride);
                            }
                            for row in 0..height {
                                sums[row][0] = A::accumulate::<$step>(sums[row][0], lhs[row], columns[0]);
                                sums[row][1] = A::accumulate::<$step>(sums[row][1], lhs[row], columns[1]);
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
                        let out = out.add($row * self.out_stride);
                        store::<A>(sums[$row], rows[$row].add(words), column_scales, out, accumulate);
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5 6 7);
        }
    }
}

/// `out[i][j] = Σ lhs[depth][i] · rhs[depth][j]`, for two panels of an even depth. Here a step of
/// the arithmetic picks a row of the tile, not a term of the sum.
///
/// # Safety
/// Both panels are in `A::LAYOUT`, and `out` has room for a square of their width.
#[inline(always)]
pub unsafe fn outer_product<A: Arithmetic>(lhs: *const f32, rhs: *const f32, depth: usize, out: *mut f32) {
    let (lanes, width) = (A::Vector::LANES, A::LAYOUT.panel);
    let (height, words) = (A::Vector::TILE_ROWS / LHS_WORDS * LHS_WORDS, A::ENCODING.words(depth) * width);
    for first in (0..width).step_by(height) {
        let mut word = 0;
        while word < words {
            let (accumulate, run_end) = (word > 0, words.min(word.saturating_add(A::RUN_WORDS.saturating_mul(width))));
            let mut sums = [[A::Vector::splat(0.0); 2]; MOST_TILE_ROWS];
            while word < run_end {
                let columns = [A::Vector::load(rhs.add(word)), A::Vector::load(rhs.add(word + lanes))];
                // One pass or another fetches each line of the panels that follow these.
                A::Vector::prefetch(
                    [lhs, rhs][first / height % 2].wrapping_add(words + word + first / height / 2 * lanes).cast(),
                );
                macro_rules! rows {
                    ($($row:literal)*) => {$(
                        if $row < height {
                            let values = A::load_lhs(lhs.add(word + (first + $row) / A::STEPS * LHS_WORDS));
                            for half in 0..2 {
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
                        store::<A>(sums[$row], lhs.wrapping_add(words + row), rhs.add(words), out.add(row * width), accumulate);
                    }
                )*};
            }
            store_rows!(0 1 2 3 4 5 6 7);
        }
    }
}

/// Widens and scales one row of a tile, and stores or adds it.
#[inline(always)]
unsafe fn store<A: Arithmetic>(
    sums: [A::Vector; 2],
    row_scale: *const f32,
    column_scales: *const f32,
    out: *mut f32,
    accumulate: bool,
) {
    for part in 0..2 * A::WIDENS_TO {
        let column = part * A::Vector::LANES;
        let mut value = A::widen(sums[part / A::WIDENS_TO], part % A::WIDENS_TO);
        if A::IS_OFFSET {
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

struct Prefetch {
    address: *const u8,
    stride: usize,
}
