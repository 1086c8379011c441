//! What a matrix product needs from an instruction set at one precision.

use super::layout::{Encoding, Layout};
use super::vector::Vector;

/// Words of a row that one [`Arithmetic::Lhs`] covers.
pub const LHS_WORDS: usize = 4;

/// A multiply-accumulate instruction and the operands that it takes.
///
/// Operands are held as 32-bit words in `f32` storage: one float, or two 16-bit values.
///
/// # Safety
/// Every method needs a CPU with the instructions, and pointers to as many words as it moves.
pub trait Arithmetic {
    type Vector: Vector;
    /// [`LHS_WORDS`] words of one row, or their address where a broadcast from memory is free.
    type Lhs: Copy;

    const ENCODING: Encoding;
    /// Multiply-accumulate steps that one `Lhs` feeds.
    const STEPS: usize = LHS_WORDS;
    /// `f32` vectors that one register of sums widens to.
    const WIDENS_TO: usize = 1;
    /// The most words that are summed before the sums are widened.
    const RUN_WORDS: usize = usize::MAX;
    /// Whether 128 is added to a row's bytes, to make them unsigned.
    const IS_OFFSET: bool = false;
    const LAYOUT: Layout = Layout { encoding: Self::ENCODING, panel: 2 * Self::WIDENS_TO * Self::Vector::LANES };

    /// Runs `work`, which must be inlined, compiled for these instructions.
    #[inline(always)]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        Self::Vector::compile(work)
    }

    unsafe fn load_lhs(row: *const f32) -> Self::Lhs;

    /// The first or the second vector of columns for term `STEP` of the words that start at `group`.
    #[inline(always)]
    unsafe fn load_rhs<const STEP: i32>(group: *const f32, half: usize) -> Self::Vector {
        Self::Vector::load(group.add((2 * STEP as usize + half) * Self::Vector::LANES))
    }

    /// Adds the products of `lhs`'s term `STEP` with `rhs` to `sums`.
    unsafe fn accumulate<const STEP: i32>(sums: Self::Vector, lhs: Self::Lhs, rhs: Self::Vector) -> Self::Vector;

    /// One of the `WIDENS_TO` parts of `sums`, as `f32`.
    #[inline(always)]
    unsafe fn widen(sums: Self::Vector, _part: usize) -> Self::Vector {
        sums
    }

    /// Stores `values` in this encoding, rounded to nearest.
    #[inline(always)]
    unsafe fn store_encoded(values: Self::Vector, to: *mut f32) {
        values.store(to);
    }
}

/// Encodes `len` values, a multiple of a line, as a row operand: its words, then its scale.
///
/// # Safety
/// `values` holds `len` floats, and `row` has room for `A::ENCODING.row_stride(len)`.
#[inline(always)]
pub unsafe fn encode_row<A: Arithmetic>(values: *const f32, len: usize, row: *mut f32) {
    let mut squares = [A::Vector::splat(0.0); 2];
    if A::ENCODING.is_scaled() {
        for at in (0..len).step_by(A::Vector::LANES) {
            let value = A::Vector::load(values.add(at));
            squares = [squares[1], measure::<A>(squares[0], value)];
        }
    }
    encode_measured_row::<A>(values, len, measured::<A>(squares), row);
}

/// Takes `value` into a running measure of a row: its sum of squares, or for bytes its largest square.
#[inline(always)]
pub fn measure<A: Arithmetic>(so_far: A::Vector, value: A::Vector) -> A::Vector {
    // A maximum alone would lose a NaN.
    if A::ENCODING == Encoding::I8 {
        value.scaled_add(0.0, (value * value).max(so_far))
    } else {
        value.mul_add(value, so_far)
    }
}

/// The measure of a row, from running measures of its parts.
#[inline(always)]
pub fn measured<A: Arithmetic>([first, second]: [A::Vector; 2]) -> f32 {
    let sum = (first + second).sum();
    if A::ENCODING == Encoding::I8 { first.max(second).largest() + 0.0 * sum } else { sum }
}

/// [`encode_row`] for a caller that has already [`measured`] the values.
#[inline(always)]
pub unsafe fn encode_measured_row<A: Arithmetic>(values: *const f32, len: usize, squares: f32, row: *mut f32) {
    let scale = A::ENCODING.scale(squares);
    let factor = A::Vector::splat(1.0 / scale);
    for at in (0..len).step_by(A::Vector::LANES) {
        A::store_encoded(A::Vector::load(values.add(at)) * factor, row.add(A::ENCODING.words(at)));
    }
    *row.add(A::ENCODING.words(len)) = scale;
}
