//! Making a product's right-hand operand: a vector of columns at a time, in any [`Layout`].

use super::buffer::LINE;
use super::layout::{Encoding, Layout};
use super::vector::Vector;

/// Transposes the first `V::LANES` vectors. Interleaving the two halves rotates the bits of an
/// element's index by one.
#[inline(always)]
fn transpose<V: Vector>(mut rows: [V; LINE]) -> [V; LINE] {
    for _ in 0..V::LANES.ilog2() {
        let before = rows;
        for row in 0..V::LANES / 2 {
            [rows[2 * row], rows[2 * row + 1]] = before[row].zip(before[row + V::LANES / 2]);
        }
    }
    rows
}

/// Writes the first `len` values of `rows` rows to `to` as `[len][lane]`. Lanes beyond `rows` are zero.
///
/// # Safety
/// `rows` is from 1 to `V::LANES`, and `to` has room for `len` vectors.
#[inline(always)]
pub unsafe fn gather_rows<V: Vector>(from: &[f32], stride: usize, rows: usize, len: usize, to: *mut f32) {
    for at in (0..len).step_by(V::LANES) {
        let count = V::LANES.min(len - at);
        let mut square = [V::splat(0.0); LINE];
        // Whole vectors are read wherever they stay within the slice; what is not wanted is dropped.
        if rows == V::LANES && (rows - 1) * stride + at + V::LANES <= from.len() {
            for row in 0..V::LANES {
                square[row] = V::load(from.as_ptr().add(row * stride + at));
            }
        } else {
            let mut copy = [[0.0; LINE]; LINE];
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
/// `from` holds `len` vectors, rounded up to `V::LANES`, and `to` holds the rows.
#[inline(always)]
pub unsafe fn scatter_rows<V: Vector>(
    from: *const f32,
    (to, stride): (*mut f32, usize),
    [rows, len]: [usize; 2],
    accumulate: bool,
) {
    for at in (0..len).step_by(V::LANES) {
        let mut square = [V::splat(0.0); LINE];
        for index in 0..V::LANES {
            square[index] = V::load(from.add((at + index) * V::LANES));
        }
        let square = transpose(square);
        for row in 0..V::LANES {
            if row < rows {
                square[row].put(to.add(row * stride + at), len - at, accumulate);
            }
        }
    }
}

/// Encodes `depth` vectors, `stride` floats apart, as the panel's columns from `column` on.
///
/// # Safety
/// `depth` is even, the layout's panel is at least a vector wide, and `panel` has room for that depth.
#[inline(always)]
pub unsafe fn encode_columns<V: Vector>(
    layout: Layout,
    (from, stride): (*const f32, usize),
    depth: usize,
    panel: *mut f32,
    column: usize,
) {
    let Layout { encoding, panel: width } = layout;
    if matches!(encoding, Encoding::I12 | Encoding::I8) {
        return super::narrow::encode_columns(layout, (from, stride), [depth, V::LANES], panel, column);
    }
    if !encoding.is_scaled() {
        for row in 0..depth {
            V::load(from.add(row * stride)).store(panel.add(row * width + column));
        }
        return;
    }
    let mut squares = [V::splat(0.0); 4];
    for row in (0..depth).step_by(2) {
        let (even, odd) = (V::load(from.add(row * stride)), V::load(from.add((row + 1) * stride)));
        squares = [squares[2], squares[3], even.mul_add(even, squares[0]), odd.mul_add(odd, squares[1])];
    }
    let mut scales = [0.0; LINE];
    (squares[0] + squares[1] + squares[2] + squares[3]).store(scales.as_mut_ptr());
    for lane in 0..V::LANES {
        scales[lane] = encoding.scale(scales[lane]);
    }
    let scales = V::load(scales.as_ptr());
    scales.store(panel.add(depth / 2 * width + column));
    let factor = V::splat(1.0) / scales;
    for row in (0..depth).step_by(2) {
        let (even, odd) = (V::load(from.add(row * stride)) * factor, V::load(from.add((row + 1) * stride)) * factor);
        let to = panel.add(row / 2 * width);
        if encoding == Encoding::I16 {
            even.integer_pairs(odd).store(to.add(column));
        } else {
            even.store_halves(to.add(column / 2));
            odd.store_halves(to.add((width + column) / 2));
        }
    }
}
