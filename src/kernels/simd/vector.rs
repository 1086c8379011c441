//! The vector operations that kernels are written in.

use std::ops::{Add, Div, Mul, Sub};

use half::f16;

use crate::kernels::buffer::CACHE_LINE;
use crate::kernels::layout::{Encoding, Word};

/// The relative error that an exponential may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Accuracy {
    /// 3e-7.
    Full,
    /// 8e-5, which is enough for a value that is then rounded to 16 bits or fewer.
    Fast,
}

impl Accuracy {
    /// The accuracy for a value that goes into a product in this encoding.
    #[inline(always)]
    pub const fn for_encoding(encoding: Encoding) -> Self {
        if encoding.is_scaled() { Self::Fast } else { Self::Full }
    }
}

/// The result of [`Vector::split_exponent`].
pub struct SplitExponent<V> {
    pub fraction: V,
    pub integer: V,
}

/// One SIMD register of `f32`.
///
/// Making a vector is unsafe, because the CPU must support the type: it must have the features that
/// [`Self::with_features`] enables. Holding a vector proves that it has, so arithmetic is safe.
///
/// # Safety
/// Kernels size their buffers by the constants here, and then access them unchecked. An implementor guarantees that:
/// - safe code cannot make a value of the type except from another one, unless every CPU supports it;
/// - a CPU that supports the type can run every method;
/// - `LANES` is 4, 8 or 16, so that it divides [`CACHE_LINE`], and `TILE_ROWS` is from 4 to 8;
/// - loads and stores need only the alignment of `f32`, keep every bit, and touch only the lanes that they name.
pub unsafe trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;

    /// Rows of the matrix kernel's register tile, which is two vectors wide.
    const TILE_ROWS: usize;

    /// The magnitude that [`Self::exp2`] must clamp its argument to, or infinity if [`Self::scale_by_exp2`] saturates.
    const MAX_EXPONENT: f32 = 100.0;

    /// Runs `work` in a function with this type's target features. Only what is inlined into `work` gets them.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R;

    /// A vector with `value` in every lane.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    unsafe fn splat(value: f32) -> Self;

    /// # Safety
    /// The CPU supports `Self`, and `from` is readable for `LANES` floats.
    unsafe fn load(from: *const f32) -> Self;

    /// # Safety
    /// `to` is writable for `LANES` floats.
    unsafe fn store(self, to: *mut f32);

    /// `self * factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger lane; a NaN in `other` is kept.
    fn max(self, other: Self) -> Self;

    /// The smaller lane; a NaN in `other` is kept.
    fn min(self, other: Self) -> Self;

    /// `self` times 2 to the power of an integer from [`Self::split_exponent`].
    fn scale_by_exp2(self, integer: Self) -> Self;

    fn reduce_sum(self) -> f32;

    fn reduce_max(self) -> f32;

    /// The lanes of both vectors in turn, starting with the first lane of `self`.
    fn interleave(self, other: Self) -> [Self; 2];

    // These four take each lane's bits for an unsigned integer. A shift is by less than 32.

    fn shifted_left(self, bits: u32) -> Self;

    fn shifted_right(self, bits: u32) -> Self;

    fn masked(self, mask: u32) -> Self;

    fn or(self, other: Self) -> Self;

    /// Converts lanes whose bits are `i32` to `f32`.
    fn integers_to_floats(self) -> Self;

    /// The bits under `mask` of the nearest integer, which is below 2²² in magnitude.
    #[inline(always)]
    fn round_to_field(self, mask: u32) -> Self {
        // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
        (self + self.constant(12_582_912.0)).masked(mask)
    }

    /// Loads at most `count` lanes, and leaves the others zero.
    ///
    /// # Safety
    /// The CPU supports `Self`, and `from` is readable for `count.min(LANES)` floats. With a count of zero it may point
    /// past its buffer.
    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        if count >= Self::LANES {
            return Self::load(from);
        }
        let mut lanes = [0.0; CACHE_LINE];
        from.copy_to_nonoverlapping(lanes.as_mut_ptr(), count);
        Self::load(lanes.as_ptr())
    }

    /// Stores at most `count` lanes.
    ///
    /// # Safety
    /// `to` is writable for `count.min(LANES)` floats.
    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        if count >= Self::LANES { self.store(to) } else { to.copy_from_nonoverlapping(self.to_array().as_ptr(), count) }
    }

    /// Stores at most `count` lanes, or with `accumulate` adds them to what is there.
    ///
    /// # Safety
    /// `to` is readable and writable for `count.min(LANES)` floats.
    #[inline(always)]
    unsafe fn store_or_add(self, to: *mut f32, count: usize, accumulate: bool) {
        let value = if accumulate { self + Self::load_partial(to, count) } else { self };
        value.store_partial(to, count);
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; CACHE_LINE] {
        let mut lanes = [0.0; CACHE_LINE];
        // SAFETY: the trait's contract keeps `LANES` within the array's length.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    /// [`Word`]s with this vector's lane in the low half and the other's in the high half, each rounded to `i16`.
    #[inline(always)]
    fn pack_i16_pairs(self, other: Self) -> Self {
        let low = self.to_array();
        let high = other.to_array();
        let bits = |value: f32| u32::from(value.round_ties_even() as i16 as u16);
        let words: [u32; CACHE_LINE] = std::array::from_fn(|lane| bits(low[lane]) | bits(high[lane]) << 16);
        // SAFETY: `self` exists, so the CPU supports its type, and the array has at least `LANES` words.
        unsafe { Self::load(words.as_ptr().cast()) }
    }

    /// Stores the lanes as IEEE half floats.
    ///
    /// # Safety
    /// `to` is writable for `LANES / 2` words.
    #[inline(always)]
    unsafe fn store_f16(self, to: *mut Word) {
        for (lane, &value) in self.to_array()[..Self::LANES].iter().enumerate() {
            *to.cast::<f16>().add(lane) = f16::from_f32(value);
        }
    }

    /// Starts to load a cache line that will be read.
    ///
    /// # Safety
    /// The CPU supports `Self`. Any address is allowed, since a prefetch never faults.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}

    /// Starts to take exclusive ownership of a cache line, so that a later store does not wait for other cores.
    ///
    /// # Safety
    /// The CPU supports `Self`. Any address is allowed, since a prefetch never faults.
    #[inline(always)]
    unsafe fn prefetch_for_write(_address: *const u8) {}

    /// A safe [`Self::splat`], for which `self` is only the proof that the CPU supports the type.
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        // SAFETY: `self` exists, so the CPU supports its type.
        unsafe { Self::splat(value) }
    }

    /// `self * factor + addend`, for a constant factor.
    #[inline(always)]
    fn scaled_add(self, factor: f32, addend: Self) -> Self {
        self.mul_add(self.constant(factor), addend)
    }

    /// Splits an exponent within ±[`Self::MAX_EXPONENT`] into a fraction from -0.5 to 0.5 and the nearest integer. The
    /// integer is in the form that [`Self::scale_by_exp2`] takes.
    #[inline(always)]
    fn split_exponent(self) -> SplitExponent<Self> {
        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits; 127 is the bias.
        const ROUNDER: f32 = 12_582_912.0 + 127.0;
        let integer = self + self.constant(ROUNDER);
        SplitExponent { fraction: self - (integer - self.constant(ROUNDER)), integer }
    }

    /// 2 to the power of each lane.
    #[inline(always)]
    fn exp2(self, accuracy: Accuracy) -> Self {
        let bounded = self.constant(Self::MAX_EXPONENT).min(self.constant(-Self::MAX_EXPONENT).max(self));
        let exponent = if Self::MAX_EXPONENT.is_finite() { bounded } else { self };
        exponent.exp2_unclamped(accuracy)
    }

    /// [`Self::exp2`] for exponents that are known to need no clamping.
    #[inline(always)]
    fn exp2_unclamped(self, accuracy: Accuracy) -> Self {
        // These polynomials fit 2^x on [-0.5, 0.5], with the highest power first.
        const FULL: [f32; 6] = [0.001_339_086, 0.009_676_032, 0.055_503_57, 0.240_221_07, 0.693_147_24, 1.000_000_1];
        const FAST: [f32; 4] = [0.055_171_67, 0.242_611_12, 0.693_261, 0.999_928_07];
        let SplitExponent { fraction, integer } = self.split_exponent();
        let coefficients = if accuracy == Accuracy::Fast { &FAST[..] } else { &FULL[..] };
        let mut series = self.constant(coefficients[0]);
        for index in 1..coefficients.len() {
            series = series.mul_add(fraction, self.constant(coefficients[index]));
        }
        series.scale_by_exp2(integer)
    }

    #[inline(always)]
    fn sigmoid(self) -> Self {
        self.constant(1.0)
            / (self.constant(1.0) + (self * self.constant(-std::f32::consts::LOG2_E)).exp2(Accuracy::Full))
    }

    #[inline(always)]
    fn silu_derivative(self) -> Self {
        let one = self.constant(1.0);
        let sigmoid = self.sigmoid();
        sigmoid * self.mul_add(one - sigmoid, one)
    }

    #[inline(always)]
    fn silu(self, accuracy: Accuracy) -> Self {
        self / (self.constant(1.0) + (self * self.constant(-std::f32::consts::LOG2_E)).exp2(accuracy))
    }
}

/// Implements the methods of [`Vector`] that work on bits, from an expression for each that touches no memory.
macro_rules! bit_operations {
    (
        shifted_left: |$left:ident, $left_bits:ident| $shifted_left:expr,
        shifted_right: |$right:ident, $right_bits:ident| $shifted_right:expr,
        masked: |$masked_value:ident, $mask:ident| $masked:expr,
        or: |$first:ident, $second:ident| $or:expr,
        integers_to_floats: |$integers:ident| $floats:expr,
    ) => {
        bit_operations!(@one shifted_left, $left, ($left_bits: u32), $shifted_left);
        bit_operations!(@one shifted_right, $right, ($right_bits: u32), $shifted_right);
        bit_operations!(@one masked, $masked_value, ($mask: u32), $masked);
        bit_operations!(@one or, $first, ($second: Self), $or);
        bit_operations!(@one integers_to_floats, $integers, (), $floats);
    };
    (@one $method:ident, $this:ident, ($($argument:ident: $type:ty)?), $body:expr) => {
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $method(self $(, $argument: $type)?) -> Self {
            let $this = self;
            // SAFETY: `self` exists, so the CPU supports its type, and the expression touches no memory.
            unsafe { $body }
        }
    };
}
pub(super) use bit_operations;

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
                // SAFETY: `self` exists, so the CPU supports its type, and the function touches no memory.
                Self(unsafe { $function(self.0, other.0) })
            }
        }
    };
}
pub(super) use operators;
