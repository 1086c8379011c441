//! Transposing between rows in memory and vectors that have a lane for each row.

use super::buffer::CACHE_LINE;
use super::pointer::Strided;
use super::simd::Vector;

/// Transposes the first `V::LANES` vectors. Interleaving the first half of the vectors with the second rotates the bits
/// of an element's index by one, so log₂(lanes) rounds exchange its row and its column.
#[inline(always)]
fn transpose<V: Vector>(mut rows: [V; CACHE_LINE]) -> [V; CACHE_LINE] {
    for _ in 0..V::LANES.ilog2() {
        let before = rows;
        for row in 0..V::LANES / 2 {
            [rows[2 * row], rows[2 * row + 1]] = before[row].interleave(before[row + V::LANES / 2]);
        }
    }
    rows
}

/// Writes the first `len` values of `rows` rows to `to` as `[len][lane]`. Lanes beyond `rows` are zero.
///
/// # Safety
/// The CPU supports `V`, `rows` is at most `V::LANES`, and `to` is writable for `len` vectors. Reads of `from` are
/// checked.
#[inline(always)]
pub unsafe fn gather_rows<V: Vector>(from: &[f32], stride: usize, rows: usize, len: usize, to: *mut f32) {
    for at in (0..len).step_by(V::LANES) {
        let count = V::LANES.min(len - at);
        let mut square = [V::splat(0.0); CACHE_LINE];
        // Whole vectors are read wherever they stay within the slice, and the values past `len` are not stored.
        if rows == V::LANES && (rows - 1) * stride + at + V::LANES <= from.len() {
            for row in 0..V::LANES {
                square[row] = V::load(from.as_ptr().add(row * stride + at));
            }
        } else {
            let mut copy = [[0.0; CACHE_LINE]; CACHE_LINE];
            for row in 0..rows {
                copy[row][..count].copy_from_slice(&from[row * stride + at..][..count]);
            }
            for row in 0..V::LANES {
                square[row] = V::load(copy[row].as_ptr());
            }
        }
        let square = transpose(square);
        for index in 0..V::LANES {
            if index < count {
                square[index].store(to.add((at + index) * V::LANES));
            }
        }
    }
}

/// The reverse of [`gather_rows`], which stores into the rows or adds to them.
///
/// # Safety
/// The CPU supports `V`. `from` is readable for `len.next_multiple_of(V::LANES)` vectors, and each of the first `rows`
/// rows of `to` is readable and writable for `len` floats.
#[inline(always)]
pub unsafe fn scatter_rows<V: Vector>(from: *const f32, to: Strided, rows: usize, len: usize, accumulate: bool) {
    for at in (0..len).step_by(V::LANES) {
        let mut square = [V::splat(0.0); CACHE_LINE];
        for index in 0..V::LANES {
            square[index] = V::load(from.add((at + index) * V::LANES));
        }
        let square = transpose(square);
        for row in 0..V::LANES {
            if row < rows {
                square[row].store_or_add(to.row(row).add(at), len - at, accumulate);
            }
        }
    }
}
