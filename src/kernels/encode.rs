//! Encoding the operands of a matrix product: rows on the left, and the columns of a panel on the right.

use super::buffer::CACHE_LINE;
use super::layout::{Encoding, Layout, Word};
use super::pointer::Strided;
use super::quantise::quantise_columns;
use super::simd::{Arithmetic, Vector};

/// Encodes `len` values as a row: its words, and then its scale.
///
/// # Safety
/// The CPU supports `A`, `len` is a multiple of [`CACHE_LINE`], `values` is readable for `len` floats, and `row` is
/// writable for `A::ENCODING.words(len) + 1` words.
#[inline(always)]
pub unsafe fn encode_row<A: Arithmetic>(values: *const f32, len: usize, row: *mut Word) {
    // Two accumulators take turns, which hides the latency of the multiply-add.
    let mut partial_norms = [A::Vector::splat(0.0); 2];
    if A::ENCODING.is_scaled() {
        for at in (0..len).step_by(A::Vector::LANES) {
            let value = A::Vector::load(values.add(at));
            partial_norms = [partial_norms[1], update_squared_norm::<A>(partial_norms[0], value)];
        }
    }
    encode_row_with_norm::<A>(values, len, reduce_squared_norm::<A>(partial_norms[0], partial_norms[1]), row);
}

/// Adds `value` to the running squared norm that a row is scaled by: the maximum norm for bytes, and otherwise the
/// Euclidean one.
#[inline(always)]
pub fn update_squared_norm<A: Arithmetic>(partial: A::Vector, value: A::Vector) -> A::Vector {
    if A::ENCODING == Encoding::I8 {
        // Adding zero times the value keeps a NaN, which a maximum alone would lose.
        value.scaled_add(0.0, (value * value).max(partial))
    } else {
        value.mul_add(value, partial)
    }
}

/// The squared norm of a row, from two accumulators of [`update_squared_norm`].
#[inline(always)]
pub fn reduce_squared_norm<A: Arithmetic>(first: A::Vector, second: A::Vector) -> f32 {
    let sum = (first + second).reduce_sum();
    if A::ENCODING == Encoding::I8 { first.max(second).reduce_max() + 0.0 * sum } else { sum }
}

/// [`encode_row`] for a caller that already has the result of [`reduce_squared_norm`].
///
/// # Safety
/// As for [`encode_row`].
#[inline(always)]
pub unsafe fn encode_row_with_norm<A: Arithmetic>(values: *const f32, len: usize, squared_norm: f32, row: *mut Word) {
    let scale = A::ENCODING.scale(squared_norm);
    let factor = A::Vector::splat(1.0 / scale);
    for at in (0..len).step_by(A::Vector::LANES) {
        A::store_encoded(A::Vector::load(values.add(at)) * factor, row.add(A::ENCODING.words(at)));
    }
    *row.add(A::ENCODING.words(len)) = scale;
}

/// Encodes `depth` vectors as the panel's columns from `column` on. The layout may be another instruction set's.
///
/// # Safety
/// - The CPU supports `V`, and each of the first `depth` rows of `from` is readable for a vector.
/// - `depth` is even, and a multiple of [`CACHE_LINE`] for a 12-bit or an 8-bit encoding.
/// - `column` is a multiple of `V::LANES`, and `column + V::LANES` is at most `layout.panel`.
/// - `panel` is writable for `layout.panel_len(depth)` words.
#[inline(always)]
pub unsafe fn encode_columns<V: Vector>(layout: Layout, from: Strided, depth: usize, panel: *mut Word, column: usize) {
    let Layout { encoding, panel: width } = layout;
    if matches!(encoding, Encoding::I12 | Encoding::I8) {
        return quantise_columns(layout, from, depth, panel, column..column + V::LANES);
    }
    if !encoding.is_scaled() {
        for row in 0..depth {
            V::load(from.row(row)).store(panel.add(row * width + column));
        }
        return;
    }
    let scales = column_scales::<V>(encoding, from, depth);
    scales.store(panel.add(depth / 2 * width + column));
    let factor = V::splat(1.0) / scales;
    for row in (0..depth).step_by(2) {
        let even = V::load(from.row(row)) * factor;
        let odd = V::load(from.row(row + 1)) * factor;
        store_row_pair(layout, [even, odd], panel, row, column);
    }
}

/// Stores a vector of columns of an even `row` of a panel, and of the next, in 32 or 16 bits. They are already scaled.
///
/// # Safety
/// Both rows lie within the writable `panel`, and `column` starts a vector within its width.
#[inline(always)]
pub unsafe fn store_row_pair<V: Vector>(layout: Layout, values: [V; 2], panel: *mut Word, row: usize, column: usize) {
    let [even, odd] = values;
    let width = layout.panel;
    let to = panel.add(layout.encoding.words(row) * width);
    match layout.encoding {
        Encoding::I16 => even.pack_i16_pairs(odd).store(to.add(column)),
        Encoding::F16 => {
            even.store_f16(to.add(column / 2));
            odd.store_f16(to.add((width + column) / 2));
        }
        _ => {
            even.store(to.add(column));
            odd.store(to.add(width + column));
        }
    }
}

/// The scale of each column in a 16-bit encoding.
///
/// # Safety
/// The CPU supports `V`, `depth` is even, and each of the first `depth` rows of `from` is readable for a vector.
#[inline(always)]
unsafe fn column_scales<V: Vector>(encoding: Encoding, from: Strided, depth: usize) -> V {
    // Four accumulators take turns, which hides the latency of the multiply-add.
    let mut squares = [V::splat(0.0); 4];
    for row in (0..depth).step_by(2) {
        let even = V::load(from.row(row));
        let odd = V::load(from.row(row + 1));
        squares = [squares[2], squares[3], even.mul_add(even, squares[0]), odd.mul_add(odd, squares[1])];
    }
    let mut scales = [0.0; CACHE_LINE];
    (squares[0] + squares[1] + squares[2] + squares[3]).store(scales.as_mut_ptr());
    for lane in 0..V::LANES {
        scales[lane] = encoding.scale(scales[lane]);
    }
    V::load(scales.as_ptr())
}
