//! AVX2 and AVX-512. Their `half` is 16-bit integers, which every such CPU multiplies in pairs.

use std::arch::x86_64::*;

use super::arithmetic::Arithmetic;
use super::layout::Encoding;
use super::vector::{Vector, operators};

/// The methods of [`Vector`] that are one intrinsic at either width.
macro_rules! intrinsics {
    ($splat:ident, $load:ident, $store:ident, $mul_add:ident, $max:ident, $min:ident) => {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            Self($splat(value))
        }

        #[inline(always)]
        unsafe fn load(from: *const f32) -> Self {
            Self($load(from))
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32) {
            $store(to, self.0);
        }

        #[inline(always)]
        fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        fn max(self, other: Self) -> Self {
            Self(unsafe { $max(self.0, other.0) })
        }

        #[inline(always)]
        fn min(self, other: Self) -> Self {
            Self(unsafe { $min(self.0, other.0) })
        }

        #[inline(always)]
        unsafe fn prefetch(address: *const u8) {
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }

        /// The intrinsic needs a target feature that is not stable. CPUs without the instruction skip it.
        #[inline(always)]
        unsafe fn prefetch_to_write(address: *const u8) {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    };
}

/// Folds the eight lanes of an AVX register with a 128-bit operation.
macro_rules! fold_lanes {
    ($register:expr, $operation:ident) => {{
        let four = $operation(_mm256_castps256_ps128($register), _mm256_extractf128_ps::<1>($register));
        let two = $operation(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($operation(two, _mm_movehdup_ps(two)))
    }};
}

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

operators!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

// SAFETY (each block): a vector exists only where its instruction set does.
impl Vector for Avx2 {
    const LANES: usize = 8;
    const TILE_ROWS: usize = 6;

    #[target_feature(enable = "avx2,fma")]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics!(_mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps, _mm256_max_ps, _mm256_min_ps);

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        self * unsafe { Self::from_bits(_mm256_slli_epi32::<23>(whole.bits())) }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { fold_lanes!(self.0, _mm_add_ps) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { fold_lanes!(self.0, _mm_max_ps) }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }

    #[inline(always)]
    fn integer_pairs(self, other: Self) -> Self {
        unsafe {
            let (low, high) = (_mm256_cvtps_epi32(self.0), _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(other.0)));
            Self::from_bits(_mm256_blend_epi16::<0xaa>(low, high))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

operators!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

// SAFETY (each block): a vector exists only where its instruction set does.
impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 8;
    const LARGEST_POWER: f32 = f32::INFINITY;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics!(_mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps, _mm512_max_ps, _mm512_min_ps);

    #[inline(always)]
    fn split_power(self) -> [Self; 2] {
        let fraction = Self(unsafe { _mm512_reduce_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0) });
        [fraction, self - fraction]
    }

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        Self(unsafe { _mm512_scalef_ps(self.0, whole.0) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
    }

    #[inline(always)]
    fn integer_pairs(self, other: Self) -> Self {
        unsafe {
            let (low, high) = (_mm512_cvtps_epi32(self.0), _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(other.0)));
            Self::from_bits(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, high))
        }
    }

    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        if count >= Self::LANES { Self::load(from) } else { Self(_mm512_maskz_loadu_ps((1 << count) - 1, from)) }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        if count >= Self::LANES { self.store(to) } else { _mm512_mask_storeu_ps(to, (1 << count) - 1, self.0) }
    }
}

/// Defines an [`Arithmetic`] on integers, from the instruction that adds their products.
macro_rules! integer_products {
    ($name:ident: $encoding:ident by $store:ident on $vector:ident with $features:literal, |$sums:ident, $lhs:ident, $rhs:ident| $accumulate:expr) => {
        pub struct $name;

        impl Arithmetic for $name {
            type Vector = $vector;
            type Lhs = *const f32;

            const ENCODING: Encoding = Encoding::$encoding;
            const IS_OFFSET: bool = matches!(Self::ENCODING, Encoding::I8);

            #[target_feature(enable = $features)]
            unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
                work()
            }

            #[inline(always)]
            unsafe fn load_lhs(row: *const f32) -> *const f32 {
                row
            }

            #[inline(always)]
            unsafe fn accumulate<const STEP: i32>(sums: $vector, lhs: *const f32, rhs: $vector) -> $vector {
                let word = $vector::splat(*lhs.add(STEP as usize));
                let [$sums, $lhs, $rhs] = [sums.bits(), word.bits(), rhs.bits()];
                $vector::from_bits($accumulate)
            }

            #[inline(always)]
            unsafe fn widen(sums: $vector, _part: usize) -> $vector {
                sums.integers_to_floats()
            }

            #[inline(always)]
            unsafe fn store_encoded(values: $vector, to: *mut f32) {
                values.$store(to);
            }
        }
    };
}

integer_products!(Avx2Pairs: I16 by store_as_i16 on Avx2 with "avx2,fma", |sums, lhs, rhs| {
    _mm256_add_epi32(sums, _mm256_madd_epi16(lhs, rhs))
});
integer_products!(Avx2Vnni: I16 by store_as_i16 on Avx2 with "avx2,fma,avxvnni", |sums, lhs, rhs| {
    _mm256_dpwssds_avx_epi32(sums, lhs, rhs)
});
integer_products!(Avx512Pairs: I16 by store_as_i16 on Avx512 with "avx512f,avx512bw,avx512dq,avx512vl", |sums, lhs, rhs| {
    _mm512_add_epi32(sums, _mm512_madd_epi16(lhs, rhs))
});
// The sums cannot overflow. The saturating form is used because LLVM splits the other in two.
integer_products!(Avx512Vnni: I16 by store_as_i16 on Avx512 with "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", |sums, lhs, rhs| {
    _mm512_dpwssds_epi32(sums, lhs, rhs)
});
integer_products!(Avx2Bytes: I8 by store_as_offset_bytes on Avx2 with "avx2,fma,avxvnni", |sums, lhs, rhs| {
    _mm256_dpbusd_avx_epi32(sums, lhs, rhs)
});
integer_products!(Avx512Bytes: I8 by store_as_offset_bytes on Avx512 with "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", |sums, lhs, rhs| {
    _mm512_dpbusd_epi32(sums, lhs, rhs)
});

/// Pairs of `i16` with filters of 12 bits.
pub struct Twelve<A>(A);

impl<A: Arithmetic<Vector: Words>> Arithmetic for Twelve<A> {
    type Vector = A::Vector;
    type Lhs = A::Lhs;
    const ENCODING: Encoding = Encoding::I12;

    #[inline(always)]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        A::compile(work)
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const f32) -> A::Lhs {
        A::load_lhs(row)
    }

    #[inline(always)]
    unsafe fn load_rhs<const STEP: i32>(group: *const f32, half: usize) -> A::Vector {
        if STEP < 3 {
            return A::load_rhs::<STEP>(group, half);
        }
        let (first, second) = (A::load_rhs::<0>(group, half), A::load_rhs::<1>(group, half));
        first.shifted_add(second).shifted_add(A::load_rhs::<2>(group, half)).shifted_add(A::Vector::splat(0.0))
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: A::Vector, lhs: A::Lhs, rhs: A::Vector) -> A::Vector {
        A::accumulate::<STEP>(sums, lhs, rhs)
    }

    #[inline(always)]
    unsafe fn widen(sums: A::Vector, part: usize) -> A::Vector {
        A::widen(sums, part)
    }

    #[inline(always)]
    unsafe fn store_encoded(values: A::Vector, to: *mut f32) {
        A::store_encoded(values, to);
    }
}

pub trait Words: Vector {
    /// `(self << 4) + other`, in lanes of 16 bits.
    unsafe fn shifted_add(self, other: Self) -> Self;
}

impl Words for Avx2 {
    #[inline(always)]
    unsafe fn shifted_add(self, other: Self) -> Self {
        Self::from_bits(_mm256_add_epi16(_mm256_slli_epi16::<4>(self.bits()), other.bits()))
    }
}

impl Words for Avx512 {
    #[inline(always)]
    unsafe fn shifted_add(self, other: Self) -> Self {
        Self::from_bits(_mm512_add_epi16(_mm512_slli_epi16::<4>(self.bits()), other.bits()))
    }
}

impl Avx2 {
    #[inline(always)]
    unsafe fn store_as_offset_bytes(self, to: *mut f32) {
        let whole = _mm256_cvtps_epi32((self + Self::splat(128.0)).0);
        let narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
        _mm_storel_epi64(to.cast(), _mm_packus_epi16(narrow, narrow));
    }

    #[inline(always)]
    unsafe fn bits(self) -> __m256i {
        _mm256_castps_si256(self.0)
    }

    #[inline(always)]
    unsafe fn from_bits(bits: __m256i) -> Self {
        Self(_mm256_castsi256_ps(bits))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        Self(_mm256_cvtepi32_ps(self.bits()))
    }

    #[inline(always)]
    unsafe fn store_as_i16(self, to: *mut f32) {
        let whole = _mm256_cvtps_epi32(self.0);
        let narrow = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256::<1>(whole));
        _mm_storeu_si128(to.cast(), narrow);
    }
}

impl Avx512 {
    #[inline(always)]
    unsafe fn store_as_offset_bytes(self, to: *mut f32) {
        _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32((self + Self::splat(128.0)).0)));
    }

    #[inline(always)]
    unsafe fn bits(self) -> __m512i {
        _mm512_castps_si512(self.0)
    }

    #[inline(always)]
    unsafe fn from_bits(bits: __m512i) -> Self {
        Self(_mm512_castsi512_ps(bits))
    }

    #[inline(always)]
    unsafe fn integers_to_floats(self) -> Self {
        Self(_mm512_cvtepi32_ps(self.bits()))
    }

    #[inline(always)]
    unsafe fn store_as_i16(self, to: *mut f32) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(self.0)));
    }
}
