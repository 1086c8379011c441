//! AVX2 and AVX-512. Their `half` is 16-bit integers, which every such CPU multiplies in pairs.

use std::arch::x86_64::*;

use super::arithmetic::Arithmetic;
use super::vector::{SplitExponent, Vector, bit_operations, operators};
use crate::kernels::layout::{Encoding, Word};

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
            // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
            Self(unsafe { $mul_add(self.0, factor.0, addend.0) })
        }

        #[inline(always)]
        fn max(self, other: Self) -> Self {
            // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
            Self(unsafe { $max(self.0, other.0) })
        }

        #[inline(always)]
        fn min(self, other: Self) -> Self {
            // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
            Self(unsafe { $min(self.0, other.0) })
        }

        #[inline(always)]
        unsafe fn prefetch(address: *const u8) {
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }

        /// The intrinsic needs a target feature that is not stable. CPUs without the instruction skip it.
        #[inline(always)]
        unsafe fn prefetch_for_write(address: *const u8) {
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

// SAFETY: the field is private, and only unsafe functions make a first value. The methods need only AVX2 and FMA, and
// use the unaligned loads and stores of 8 floats.
unsafe impl Vector for Avx2 {
    const LANES: usize = 8;
    // The 12 registers of sums, 2 of columns and a broadcast fit in the 16 that there are.
    const TILE_ROWS: usize = 6;

    #[target_feature(enable = "avx2,fma")]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics!(_mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps, _mm256_max_ps, _mm256_min_ps);

    bit_operations! {
        shifted_left: |value, bits| Self::from_bits(_mm256_sllv_epi32(value.bits(), _mm256_set1_epi32(bits as i32))),
        shifted_right: |value, bits| Self::from_bits(_mm256_srlv_epi32(value.bits(), _mm256_set1_epi32(bits as i32))),
        masked: |value, mask| Self::from_bits(_mm256_and_si256(value.bits(), _mm256_set1_epi32(mask as i32))),
        or: |first, second| Self::from_bits(_mm256_or_si256(first.bits(), second.bits())),
        integers_to_floats: |value| Self(_mm256_cvtepi32_ps(value.bits())),
    }

    #[inline(always)]
    fn scale_by_exp2(self, integer: Self) -> Self {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        self * unsafe { Self::from_bits(_mm256_slli_epi32::<23>(integer.bits())) }
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe { fold_lanes!(self.0, _mm_add_ps) }
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe { fold_lanes!(self.0, _mm_max_ps) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe {
            let low = _mm256_unpacklo_ps(self.0, other.0);
            let high = _mm256_unpackhi_ps(self.0, other.0);
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }

    #[inline(always)]
    fn pack_i16_pairs(self, other: Self) -> Self {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe {
            let low = _mm256_cvtps_epi32(self.0);
            let high = _mm256_slli_epi32::<16>(_mm256_cvtps_epi32(other.0));
            Self::from_bits(_mm256_blend_epi16::<0xaa>(low, high))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

operators!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

// SAFETY: the field is private, and only unsafe functions make a first value. The methods need only AVX-512 F, BW and
// DQ, and use the unaligned loads and stores of 16 floats. A lane that is masked out is not accessed.
unsafe impl Vector for Avx512 {
    const LANES: usize = 16;
    const TILE_ROWS: usize = 8;
    const MAX_EXPONENT: f32 = f32::INFINITY;

    #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    intrinsics!(_mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps, _mm512_max_ps, _mm512_min_ps);

    bit_operations! {
        shifted_left: |value, bits| Self::from_bits(_mm512_sllv_epi32(value.bits(), _mm512_set1_epi32(bits as i32))),
        shifted_right: |value, bits| Self::from_bits(_mm512_srlv_epi32(value.bits(), _mm512_set1_epi32(bits as i32))),
        masked: |value, mask| Self::from_bits(_mm512_and_si512(value.bits(), _mm512_set1_epi32(mask as i32))),
        or: |first, second| Self::from_bits(_mm512_or_si512(first.bits(), second.bits())),
        integers_to_floats: |value| Self(_mm512_cvtepi32_ps(value.bits())),
    }

    #[inline(always)]
    fn split_exponent(self) -> SplitExponent<Self> {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        let fraction = Self(unsafe { _mm512_reduce_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0) });
        SplitExponent { fraction, integer: self - fraction }
    }

    #[inline(always)]
    fn scale_by_exp2(self, integer: Self) -> Self {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        Self(unsafe { _mm512_scalef_ps(self.0, integer.0) })
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe { _mm512_reduce_add_ps(self.0) }
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe { _mm512_reduce_max_ps(self.0) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
    }

    #[inline(always)]
    fn pack_i16_pairs(self, other: Self) -> Self {
        // SAFETY: `self` exists, so the CPU has these instructions, and they touch no memory.
        unsafe {
            let low = _mm512_cvtps_epi32(self.0);
            let high = _mm512_slli_epi32::<16>(_mm512_cvtps_epi32(other.0));
            Self::from_bits(_mm512_mask_blend_epi16(0xaaaa_aaaa, low, high))
        }
    }

    #[inline(always)]
    unsafe fn load_partial(from: *const f32, count: usize) -> Self {
        if count >= Self::LANES { Self::load(from) } else { Self(_mm512_maskz_loadu_ps((1 << count) - 1, from)) }
    }

    #[inline(always)]
    unsafe fn store_partial(self, to: *mut f32, count: usize) {
        if count >= Self::LANES { self.store(to) } else { _mm512_mask_storeu_ps(to, (1 << count) - 1, self.0) }
    }
}

/// Defines an [`Arithmetic`] on integers, from the instruction that adds their products to `i32` sums.
///
/// `$features` must cover both `$vector` and `$accumulate`, and `$store` must write the width of `$encoding`.
macro_rules! integer_products {
    (
        name: $name:ident,
        vector: $vector:ident,
        encoding: $encoding:ident,
        store: $store:ident,
        features: $features:literal,
        accumulate: |$sums:ident, $lhs:ident, $rhs:ident| $accumulate:expr,
        $(accumulate_row: $accumulate_row:ident,)?
    ) => {
        pub struct $name;

        // SAFETY: each use below lists the features of its vector and its instruction, and the store of its encoding.
        // A step reads one word of its group, and only `I8` has a zero point.
        unsafe impl Arithmetic for $name {
            type Vector = $vector;
            type Lhs = *const Word;

            const ENCODING: Encoding = Encoding::$encoding;
            const HAS_ZERO_POINT: bool = matches!(Self::ENCODING, Encoding::I8);

            #[target_feature(enable = $features)]
            unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
                work()
            }

            #[inline(always)]
            unsafe fn load_lhs(row: *const Word) -> *const Word {
                row
            }

            #[inline(always)]
            unsafe fn accumulate<const STEP: i32>(sums: $vector, lhs: *const Word, rhs: $vector) -> $vector {
                let word = $vector::splat(*lhs.add(STEP as usize));
                let $sums = sums.bits();
                let $lhs = word.bits();
                let $rhs = rhs.bits();
                $vector::from_bits($accumulate)
            }

            $(
                #[inline(always)]
                unsafe fn accumulate_row<const STEP: i32>(sums: [$vector; 2], lhs: *const Word, rhs: [$vector; 2]) -> [$vector; 2] {
                    $accumulate_row::<STEP>(sums, lhs, rhs)
                }
            )?

            #[inline(always)]
            unsafe fn widen(sums: $vector, _part: usize) -> $vector {
                sums.integers_to_floats()
            }

            #[inline(always)]
            unsafe fn store_encoded(values: $vector, to: *mut Word) {
                values.$store(to);
            }
        }
    };
}

integer_products! {
    name: Avx2I16,
    vector: Avx2,
    encoding: I16,
    store: store_as_i16,
    features: "avx2,fma",
    accumulate: |sums, lhs, rhs| _mm256_add_epi32(sums, _mm256_madd_epi16(lhs, rhs)),
    accumulate_row: multiply_add_row,
}

/// The tile leaves two of AVX2's registers free, which is just enough in this order. Given intrinsics, LLVM regroups the
/// integer sums and keeps most of them on the stack, which costs a fifth of the speed.
///
/// # Safety
/// The CPU has AVX2, and word `STEP` of `lhs` is readable.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn multiply_add_row<const STEP: i32>(sums: [Avx2; 2], lhs: *const Word, rhs: [Avx2; 2]) -> [Avx2; 2] {
    let [Avx2(mut left_sums), Avx2(mut right_sums)] = sums;
    std::arch::asm!(
        "vbroadcastss {word}, [{lhs} + {offset}]",
        "vpmaddwd {products}, {word}, {left}",
        "vpmaddwd {word}, {word}, {right}",
        "vpaddd {left_sums}, {left_sums}, {products}",
        "vpaddd {right_sums}, {right_sums}, {word}",
        lhs = in(reg) lhs,
        offset = const 4 * STEP,
        left = in(ymm_reg) rhs[0].0,
        right = in(ymm_reg) rhs[1].0,
        left_sums = inout(ymm_reg) left_sums,
        right_sums = inout(ymm_reg) right_sums,
        word = out(ymm_reg) _,
        products = out(ymm_reg) _,
        options(nostack, readonly, preserves_flags),
    );
    [Avx2(left_sums), Avx2(right_sums)]
}

integer_products! {
    name: Avx2VnniI16,
    vector: Avx2,
    encoding: I16,
    store: store_as_i16,
    features: "avx2,fma,avxvnni",
    accumulate: |sums, lhs, rhs| _mm256_dpwssds_avx_epi32(sums, lhs, rhs),
}

integer_products! {
    name: Avx512I16,
    vector: Avx512,
    encoding: I16,
    store: store_as_i16,
    features: "avx512f,avx512bw,avx512dq,avx512vl",
    accumulate: |sums, lhs, rhs| _mm512_add_epi32(sums, _mm512_madd_epi16(lhs, rhs)),
}

// The sums cannot overflow. The saturating form is used because LLVM splits the other in two.
integer_products! {
    name: Avx512VnniI16,
    vector: Avx512,
    encoding: I16,
    store: store_as_i16,
    features: "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
    accumulate: |sums, lhs, rhs| _mm512_dpwssds_epi32(sums, lhs, rhs),
}

integer_products! {
    name: Avx2VnniI8,
    vector: Avx2,
    encoding: I8,
    store: store_as_u8,
    features: "avx2,fma,avxvnni",
    accumulate: |sums, lhs, rhs| _mm256_dpbusd_avx_epi32(sums, lhs, rhs),
}

integer_products! {
    name: Avx512VnniI8,
    vector: Avx512,
    encoding: I8,
    store: store_as_u8,
    features: "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
    accumulate: |sums, lhs, rhs| _mm512_dpbusd_epi32(sums, lhs, rhs),
}

/// The `i16` arithmetic `A` with 12-bit weights, which it unpacks as it loads them.
pub struct I12Weights<A>(A);

// SAFETY: it runs with `A`'s features, which cover `shifted_add`, and its rows are `A`'s. A group of a 12-bit panel
// holds three steps, and `load_rhs` reads only those.
unsafe impl<A: Arithmetic<Vector: I16Lanes>> Arithmetic for I12Weights<A> {
    type Vector = A::Vector;
    type Lhs = A::Lhs;
    const ENCODING: Encoding = Encoding::I12;

    #[inline(always)]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        A::with_features(work)
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const Word) -> A::Lhs {
        A::load_lhs(row)
    }

    #[inline(always)]
    unsafe fn load_rhs<const STEP: i32>(group: *const Word, half: usize) -> A::Vector {
        if STEP < 3 {
            return A::load_rhs::<STEP>(group, half);
        }
        // The fourth step is `(first << 12) + (second << 8) + (third << 4)`; see `quantise.rs`.
        let first = A::load_rhs::<0>(group, half);
        let second = A::load_rhs::<1>(group, half);
        let third = A::load_rhs::<2>(group, half);
        first.shifted_add(second).shifted_add(third).shifted_add(A::Vector::splat(0.0))
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: A::Vector, lhs: A::Lhs, rhs: A::Vector) -> A::Vector {
        A::accumulate::<STEP>(sums, lhs, rhs)
    }

    #[inline(always)]
    unsafe fn accumulate_row<const STEP: i32>(
        sums: [A::Vector; 2],
        lhs: A::Lhs,
        rhs: [A::Vector; 2],
    ) -> [A::Vector; 2] {
        A::accumulate_row::<STEP>(sums, lhs, rhs)
    }

    #[inline(always)]
    unsafe fn widen(sums: A::Vector, part: usize) -> A::Vector {
        A::widen(sums, part)
    }

    #[inline(always)]
    unsafe fn store_encoded(values: A::Vector, to: *mut Word) {
        A::store_encoded(values, to);
    }
}

/// A vector whose bits can be treated as lanes of `i16`.
pub trait I16Lanes: Vector {
    /// `(self << 4) + other`, in lanes of 16 bits.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    unsafe fn shifted_add(self, other: Self) -> Self;
}

impl I16Lanes for Avx2 {
    #[inline(always)]
    unsafe fn shifted_add(self, other: Self) -> Self {
        Self::from_bits(_mm256_add_epi16(_mm256_slli_epi16::<4>(self.bits()), other.bits()))
    }
}

impl I16Lanes for Avx512 {
    #[inline(always)]
    unsafe fn shifted_add(self, other: Self) -> Self {
        Self::from_bits(_mm512_add_epi16(_mm512_slli_epi16::<4>(self.bits()), other.bits()))
    }
}

impl Avx2 {
    /// Rounds the lanes, adds the zero point of 128, and stores them as bytes.
    ///
    /// # Safety
    /// `to` is writable for `LANES / 4` words.
    #[inline(always)]
    unsafe fn store_as_u8(self, to: *mut Word) {
        let integer = _mm256_cvtps_epi32((self + Self::splat(128.0)).0);
        let packed = _mm_packs_epi32(_mm256_castsi256_si128(integer), _mm256_extracti128_si256::<1>(integer));
        _mm_storel_epi64(to.cast(), _mm_packus_epi16(packed, packed));
    }

    /// The same bits, as an integer register.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    #[inline(always)]
    unsafe fn bits(self) -> __m256i {
        _mm256_castps_si256(self.0)
    }

    /// # Safety
    /// The CPU supports `Self`, since the result is taken as proof of that.
    #[inline(always)]
    unsafe fn from_bits(bits: __m256i) -> Self {
        Self(_mm256_castsi256_ps(bits))
    }

    /// Rounds the lanes, and stores them as `i16`.
    ///
    /// # Safety
    /// `to` is writable for `LANES / 2` words.
    #[inline(always)]
    unsafe fn store_as_i16(self, to: *mut Word) {
        let integer = _mm256_cvtps_epi32(self.0);
        let packed = _mm_packs_epi32(_mm256_castsi256_si128(integer), _mm256_extracti128_si256::<1>(integer));
        _mm_storeu_si128(to.cast(), packed);
    }
}

impl Avx512 {
    /// Rounds the lanes, adds the zero point of 128, and stores them as bytes.
    ///
    /// # Safety
    /// `to` is writable for `LANES / 4` words.
    #[inline(always)]
    unsafe fn store_as_u8(self, to: *mut Word) {
        _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32((self + Self::splat(128.0)).0)));
    }

    /// The same bits, as an integer register.
    ///
    /// # Safety
    /// The CPU supports `Self`.
    #[inline(always)]
    unsafe fn bits(self) -> __m512i {
        _mm512_castps_si512(self.0)
    }

    /// # Safety
    /// The CPU supports `Self`, since the result is taken as proof of that.
    #[inline(always)]
    unsafe fn from_bits(bits: __m512i) -> Self {
        Self(_mm512_castsi512_ps(bits))
    }

    /// Rounds the lanes, and stores them as `i16`.
    ///
    /// # Safety
    /// `to` is writable for `LANES / 2` words.
    #[inline(always)]
    unsafe fn store_as_i16(self, to: *mut Word) {
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(self.0)));
    }
}
