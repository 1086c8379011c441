//! Filters in fewer than 16 bits. They are encoded only when they are packed, so this is plain code.

use std::slice::from_raw_parts_mut;

use super::buffer::LINE;
use super::layout::{Encoding, Layout};

/// The largest size of a 12-bit value, which leaves room for its low bits.
const LARGEST: f32 = 32_750.0;
/// With a row's length of 32,000, no sum reaches 2³¹.
const LENGTH: f32 = 64_000.0;

/// Encodes `depth` rows of `lanes` columns, `stride` floats apart, as the panel's columns from `column` on.
///
/// # Safety
/// `depth` is a multiple of a line, and `panel` has room for it.
#[inline(always)]
pub unsafe fn encode_columns(
    layout: Layout,
    (from, stride): (*const f32, usize),
    [depth, lanes]: [usize; 2],
    panel: *mut f32,
    column: usize,
) {
    let (width, is_byte) = (layout.panel, layout.encoding == Encoding::I8);
    let words = from_raw_parts_mut(panel.cast::<u32>(), layout.panel_len(depth));
    let (mut squares, mut peaks, mut sums) = ([0f32; LINE], [1e-30f32; LINE], [0i32; LINE]);
    for row in 0..depth {
        for lane in 0..lanes {
            let value = *from.add(row * stride + lane);
            (squares[lane], peaks[lane]) = (squares[lane] + value * value, peaks[lane].max(value.abs()));
        }
    }
    let scales: [f32; LINE] = std::array::from_fn(|lane| {
        if is_byte { peaks[lane] / 127.0 } else { (squares[lane].sqrt() / LENGTH).max(peaks[lane] / LARGEST) }
    });
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    let whole =
        |row: usize, lane: usize| (*from.add(row * stride + lane) / scales[lane] + 12_582_912.0).to_bits() as i16;
    if is_byte {
        for word in 0..depth / 4 {
            for lane in 0..lanes {
                let values = [
                    whole(4 * word, lane),
                    whole(4 * word + 1, lane),
                    whole(4 * word + 2, lane),
                    whole(4 * word + 3, lane),
                ];
                sums[lane] += i32::from(values[0] + values[1] + values[2] + values[3]);
                words[word * width + column + lane] =
                    u32::from_le_bytes([values[0] as u8, values[1] as u8, values[2] as u8, values[3] as u8]);
            }
        }
    } else {
        for group in 0..depth / 8 {
            for lane in 0..lanes {
                let half = |first: usize| {
                    three_for_four([
                        whole(first, lane),
                        whole(first + 2, lane),
                        whole(first + 4, lane),
                        whole(first + 6, lane),
                    ])
                };
                let (low, high) = (half(8 * group), half(8 * group + 1));
                for part in 0..3 {
                    words[(3 * group + part) * width + column + lane] =
                        u32::from(low[part] as u16) | u32::from(high[part] as u16) << 16;
                }
            }
        }
    }
    let end = layout.values_len(depth) + column;
    for lane in 0..lanes {
        words[end + lane] = scales[lane].to_bits();
        if is_byte {
            words[end + width + lane] = (128.0 * sums[lane] as f32).to_bits();
        }
    }
}

/// Moves the first three values by at most 8 each, so that `(a << 12) + (b << 8) + (c << 4)` is the
/// fourth, as nearly. Their low bits then carry it, and reading them needs no mask.
#[inline(always)]
fn three_for_four(values: [i16; 4]) -> [i16; 3] {
    let (mut stored, mut missing) = ([0; 3], values[3].wrapping_add(8) >> 4);
    for part in (0..3).rev() {
        stored[part] = values[part] + ((missing.wrapping_sub(values[part]).wrapping_add(8) & 15) - 8);
        missing = missing.wrapping_sub(stored[part]) >> 4;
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
            let values = [(); 4].map(|()| (generator.next_u32() as i16).clamp(-LARGEST as i16, LARGEST as i16));
            let [a, b, c] = three_for_four(values);
            let read = [a, b, c, (a << 12).wrapping_add(b << 8).wrapping_add(c << 4)];
            assert!(read.iter().zip(values).all(|(read, value)| read.abs_diff(value) <= 8), "{read:?} for {values:?}");
        }
    }
}
