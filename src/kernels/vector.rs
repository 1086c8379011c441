//! The vector operations that kernels are written in.

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

use super::buffer::LINE;

/// One register of `f32`.
///
/// Making a vector is unsafe, because the CPU must have the instruction set. Holding one proves
/// that it has, so arithmetic is safe.
pub trait Vector: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> {
    const LANES: usize;
    /// Rows of the matrix kernel's register tile, which is two vectors wide.
    const TILE_ROWS: usize;
    /// What a power of 2 must be clamped to.
    const LARGEST_POWER: f32 = 100.0;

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
    /// `self` times 2 to the power of a whole number from [`Self::split_power`].
    fn times_power(self, whole: Self) -> Self;
    fn sum(self) -> f32;
    fn largest(self) -> f32;
    /// The lanes of both vectors, taken in turn.
    fn zip(self, other: Self) -> [Self; 2];

    /// Loads at most `count` lanes, and leaves the others zero.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        if count >= Self::LANES {
            return Self::load(from);
        }
        let mut lanes = [0.0; LINE];
        from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
        Self::load(lanes.as_ptr())
    }

    /// Stores at most `count` lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        if count >= Self::LANES { self.store(to) } else { to.copy_from_nonoverlapping(self.lanes().as_ptr(), count) }
    }

    /// Stores at most `count` lanes, or adds them to what is there.
    #[inline(always)]
    unsafe fn put(self, to: *mut f32, count: usize, accumulate: bool) {
        if accumulate { self + Self::load_first(to, count) } else { self }.store_first(to, count);
    }

    #[inline(always)]
    fn lanes(self) -> [f32; LINE] {
        let mut lanes = [0.0; LINE];
        // SAFETY: no vector is wider than a line.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// Words that hold this vector's lane and then the other's, each rounded to `i16`.
    #[inline(always)]
    fn integer_pairs(self, other: Self) -> Self {
        let (low, high, bits) =
            (self.lanes(), other.lanes(), |value: f32| u32::from(value.round_ties_even() as i16 as u16));
        let words: [u32; LINE] = std::array::from_fn(|lane| bits(low[lane]) | bits(high[lane]) << 16);
        // SAFETY: `self` exists, so the CPU has this instruction set.
        unsafe { Self::load(words.as_ptr().cast()) }
    }

    /// Stores the lanes as IEEE halves.
    #[inline(always)]
    unsafe fn store_halves(self, to: *mut f32) {
        for (lane, &value) in self.lanes()[..Self::LANES].iter().enumerate() {
            *to.cast::<f16>().add(lane) = f16::from_f32(value);
        }
    }

    /// Asks for a line to be brought into this core's cache. Any address is allowed.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}

    /// Likewise, and for other cores to give it up.
    #[inline(always)]
    unsafe fn prefetch_to_write(_address: *const u8) {}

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

    /// A power within ±[`Self::LARGEST_POWER`] as its distance from the nearest whole number, and that number in
    /// the form that [`Self::times_power`] takes.
    #[inline(always)]
    fn split_power(self) -> [Self; 2] {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        let whole = self + self.constant(ROUNDER);
        [self - (whole - self.constant(ROUNDER)), whole]
    }

    /// 2 to the power of each lane, to a relative 3e-7, or if `rough` to 8e-5.
    #[inline(always)]
    fn exp2(self, rough: bool) -> Self {
        let bounded = self.constant(Self::LARGEST_POWER).min(self.constant(-Self::LARGEST_POWER).max(self));
        if Self::LARGEST_POWER.is_finite() { bounded } else { self }.exp2_within_range(rough)
    }

    /// The same for powers that need no clamping.
    #[inline(always)]
    fn exp2_within_range(self, rough: bool) -> Self {
        // Fits of 2^x on [-0.5, 0.5], highest power first.
        const FINE: [f32; 6] = [0.001_339_086, 0.009_676_032, 0.055_503_57, 0.240_221_07, 0.693_147_24, 1.000_000_1];
        const ROUGH: [f32; 4] = [0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_07];
        let ([fraction, whole], coefficients) = (self.split_power(), if rough { &ROUGH[..] } else { &FINE[..] });
        let mut series = self.constant(coefficients[0]);
        for index in 1..coefficients.len() {
            series = series.mul_add(fraction, self.constant(coefficients[index]));
        }
        series.times_power(whole)
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        self.constant(1.0) / (self.constant(1.0) + (self * self.constant(-std::f32::consts::LOG2_E)).exp2(false))
    }

    #[inline(always)]
    fn silu_slope(self) -> Self {
        let (one, sigmoid) = (self.constant(1.0), self.sigmoid());
        sigmoid * self.mul_add(one - sigmoid, one)
    }

    #[inline(always)]
    fn silu(self, rough: bool) -> Self {
        self / (self.constant(1.0) + (self * self.constant(-std::f32::consts::LOG2_E)).exp2(rough))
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
