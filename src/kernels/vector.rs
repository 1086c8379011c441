//! The vector operations that kernels are written in.

use std::ops::{Add, Div, Mul, Sub};

/// One register of `f32`.
///
/// Making a vector is unsafe, because the CPU must have the instruction set. Holding one proves
/// that it has, so arithmetic is safe.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// Rows of the matrix kernel's register tile, which is two vectors wide.
    const TILE_ROWS: usize;

    /// Runs `work`, which must be inlined, compiled for this instruction set.
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger lane; a NaN in `other` is kept.
    fn max(self, other: Self) -> Self;
    /// The smaller lane; a NaN in `other` is kept.
    fn min(self, other: Self) -> Self;
    /// Moves each lane's low bits into the exponent field.
    fn low_bits_as_exponent(self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;

    /// Asks for a line to be brought into the level-2 cache. Any address is allowed.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: `self` exists, so the CPU has this instruction set.
        unsafe { Self::splat(value) }
    }

    /// `self * factor + addend`, for a constant factor.
    #[inline(always)]
    fn scaled_add(self, factor: f32, addend: Self) -> Self {
        self.mul_add(self.constant(factor), addend)
    }

    /// 2 to the power of each lane, to a relative 3e-7, with the power clamped to ±100.
    #[inline(always)]
    fn exp2(self) -> Self {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        // A Chebyshev fit of 2^x on [-0.5, 0.5], highest power first.
        const SERIES: [f32; 5] = [0.009_676_032, 0.055_503_57, 0.240_221_07, 0.693_147_24, 1.000_000_1];
        let power = self.constant(100.0).min(self.constant(-100.0).max(self));
        let whole = power + self.constant(ROUNDER);
        let fraction = power - (whole - self.constant(ROUNDER));
        let mut series = self.constant(0.001_339_086);
        for coefficient in SERIES {
            series = series.mul_add(fraction, self.constant(coefficient));
        }
        series * whole.low_bits_as_exponent()
    }

    #[inline(always)]
    fn silu(self) -> Self {
        self / (self.constant(1.0) + (self * self.constant(-std::f32::consts::LOG2_E)).exp2())
    }
}

/// Implements `+ - * /` for a register type from four functions of two registers.
macro_rules! operators {
    ($vector:ident: $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        operators!(@one $vector, Add, add, $add);
        operators!(@one $vector, Sub, sub, $sub);
        operators!(@one $vector, Mul, mul, $mul);
        operators!(@one $vector, Div, div, $div);
    };
    (@one $vector:ident, $operator:ident, $method:ident, $function:expr) => {
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only where its instruction set does.
                Self(unsafe { $function(self.0, other.0) })
            }
        }
    };
}
pub(super) use operators;
