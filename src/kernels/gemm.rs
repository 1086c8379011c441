//! The one matrix product, under every convolution and attention.

use super::arithmetic::{Arithmetic, LHS_WORDS};
use super::vector::Vector;

const MOST_TILE_ROWS: usize = 8;

/// `out[row] (+)= lhs[row] · panel`, for one panel of columns.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    /// Values in each row, a multiple of a line.
    pub depth: usize,
    pub panel: *const f32,
    pub out: *mut f32,
    pub out_stride: usize,
    pub accumulate: bool,
}

impl Product {
    /// Computes the product, and meanwhile prefetches the panel that follows this one in memory.
    ///
    /// # Safety
    /// `lhs(row)` is an encoded row of `depth` values, `panel` is in `A::LAYOUT`, and each of
    /// `out`'s rows has room for a panel's width.
    #[inline(always)]
    pub unsafe fn run<A: Arithmetic>(self, lhs: impl Fn(usize) -> *const f32) {
        let tile_rows = A::Vector::TILE_ROWS;
        let passes = self.rows.div_ceil(tile_rows);
        let panel_bytes = 4 * A::LAYOUT.panel_len(self.depth);
        // Each pass fetches its share of the next panel, so that memory is kept evenly busy.
        let mut ahead =
            Prefetch { address: self.panel.cast::<u8>().add(panel_bytes), stride: (128 / passes.max(1)).max(1) };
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
        let column_scales = self.panel.add(words * A::LAYOUT.panel);
        let mut rhs = self.panel;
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
                            let columns = [A::Vector::load(rhs), A::Vector::load(rhs.add(lanes))];
                            rhs = rhs.add(2 * lanes);
                            if ($step * lanes) % 16 == 0 {
                                A::Vector::prefetch(ahead.address);
                                ahead.address = ahead.address.wrapping_add(ahead.stride);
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
