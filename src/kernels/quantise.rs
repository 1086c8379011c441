//! Quantising weights to 12 or 8 bits. This happens only when they are packed, so it uses no intrinsics.

use std::ops::Range;

use super::buffer::CACHE_LINE;
use super::layout::{Encoding, Layout, Word};
use super::pointer::Strided;

/// The largest magnitude of a 12-bit weight on the scale of `i16`. It leaves room to adjust the low bits.
const I12_MAX: f32 = 32_750.0;
/// The largest Euclidean norm of a 12-bit column. A row's norm is 32,000, so no sum reaches 2³¹.
const I12_MAX_NORM: f32 = 64_000.0;

/// Quantises `depth` rows of `from` into these `columns` of a panel.
///
/// # Safety
/// Each of the first `depth` rows of `from` is readable for `columns.len()` floats, and the whole of `panel` is
/// writable, which is `layout.panel_len(depth)` words.
#[inline(always)]
pub unsafe fn quantise_columns(layout: Layout, from: Strided, depth: usize, panel: *mut Word, columns: Range<usize>) {
    let words = std::slice::from_raw_parts_mut(panel.cast::<u32>(), layout.panel_len(depth));
    let lanes = columns.len();
    let mut squares = [0f32; CACHE_LINE];
    let mut maxima = [1e-30f32; CACHE_LINE];
    for row in 0..depth {
        for lane in 0..lanes {
            let value = *from.row(row).add(lane);
            squares[lane] += value * value;
            maxima[lane] = maxima[lane].max(value.abs());
        }
    }
    let scales: [f32; CACHE_LINE] = std::array::from_fn(|lane| match layout.encoding {
        Encoding::I8 => maxima[lane] / 127.0,
        _ => (squares[lane].sqrt() / I12_MAX_NORM).max(maxima[lane] / I12_MAX),
    });
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    let quantised = |row: usize, lane: usize| (*from.row(row).add(lane) / scales[lane] + 12_582_912.0).to_bits() as i16;
    let words = &mut words[columns.start..];
    if layout.encoding == Encoding::I8 {
        write_i8(layout, depth, lanes, quantised, words);
    } else {
        write_i12(layout, depth, lanes, quantised, words);
    }
    for lane in 0..lanes {
        words[layout.values_len(depth) + lane] = scales[lane].to_bits();
    }
}

/// Writes four depths to a word, and after the scales each column's correction for the rows' zero point.
#[inline(always)]
fn write_i8(layout: Layout, depth: usize, lanes: usize, quantised: impl Fn(usize, usize) -> i16, words: &mut [u32]) {
    let mut sums = [0i32; CACHE_LINE];
    for word in 0..depth / 4 {
        for lane in 0..lanes {
            let value = |byte: usize| quantised(4 * word + byte, lane);
            let values = [value(0), value(1), value(2), value(3)];
            sums[lane] += i32::from(values[0] + values[1] + values[2] + values[3]);
            words[word * layout.panel + lane] =
                u32::from_le_bytes([values[0] as u8, values[1] as u8, values[2] as u8, values[3] as u8]);
        }
    }
    for lane in 0..lanes {
        words[layout.values_len(depth) + layout.panel + lane] = (128.0 * sums[lane] as f32).to_bits();
    }
}

/// Writes eight depths to three words: the even depths in their low halves, and the odd ones in their high halves.
#[inline(always)]
fn write_i12(layout: Layout, depth: usize, lanes: usize, quantised: impl Fn(usize, usize) -> i16, words: &mut [u32]) {
    for group in 0..depth / 8 {
        for lane in 0..lanes {
            let value = |row: usize| quantised(8 * group + row, lane);
            let low = pack_four_in_three([value(0), value(2), value(4), value(6)]);
            let high = pack_four_in_three([value(1), value(3), value(5), value(7)]);
            for part in 0..3 {
                words[(3 * group + part) * layout.panel + lane] =
                    u32::from(low[part] as u16) | u32::from(high[part] as u16) << 16;
            }
        }
    }
}

/// Changes the first three values by at most 8 each, so that `(a << 12) + (b << 8) + (c << 4)` is within 8 of the
/// fourth. Their low bits then hold the fourth, and the matrix kernel can use all three without masking them.
#[inline(always)]
fn pack_four_in_three(values: [i16; 4]) -> [i16; 3] {
    let mut stored = [0; 3];
    let mut remainder = values[3].wrapping_add(8) >> 4;
    for part in (0..3).rev() {
        stored[part] = values[part] + ((remainder.wrapping_sub(values[part]).wrapping_add(8) & 15) - 8);
        remainder = remainder.wrapping_sub(stored[part]) >> 4;
    }
    stored
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_values_carry_a_fourth() {
        let mut generator = rand_mt::Mt::new(0);
        for _ in 0..10_000 {
            let values = [(); 4].map(|()| (generator.next_u32() as i16).clamp(-I12_MAX as i16, I12_MAX as i16));
            let [a, b, c] = pack_four_in_three(values);
            let read = [a, b, c, (a << 12).wrapping_add(b << 8).wrapping_add(c << 4)];
            assert!(read.iter().zip(values).all(|(read, value)| read.abs_diff(value) <= 8), "{read:?} for {values:?}");
        }
    }
}
