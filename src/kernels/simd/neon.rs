//! NEON. Its `half` is IEEE fp16, which Armv8.2 cores multiply at twice the rate of `f32`.

use std::arch::aarch64::*;
use std::arch::asm;

use super::arithmetic::Arithmetic;
use super::vector::{Vector, bit_operations, operators};
use crate::kernels::layout::{Encoding, Word};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

operators!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

// SAFETY: every aarch64 CPU has NEON. `vld1q_f32` and `vst1q_f32` move four floats, and need only their alignment.
unsafe impl Vector for Neon {
    const LANES: usize = 4;
    // The 16 registers of sums, 8 of rows and 2 of columns fit in the 32 that there are.
    const TILE_ROWS: usize = 8;

    // NEON needs no target feature. This stays a function of its own, as it is for the other instruction sets.
    #[inline(never)]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(vdupq_n_f32(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(vld1q_f32(from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self.0);
    }

    bit_operations! {
        shifted_left: |value, bits| Self::from_bits(vshlq_u32(value.bits(), vdupq_n_s32(bits as i32))),
        shifted_right: |value, bits| Self::from_bits(vshlq_u32(value.bits(), vdupq_n_s32(-(bits as i32)))),
        masked: |value, mask| Self::from_bits(vandq_u32(value.bits(), vdupq_n_u32(mask))),
        or: |first, second| Self::from_bits(vorrq_u32(first.bits(), second.bits())),
        integers_to_floats: |value| Self(vcvtq_f32_s32(vreinterpretq_s32_f32(value.0))),
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        Self(unsafe { vmaxq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        Self(unsafe { vminq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn scale_by_exp2(self, integer: Self) -> Self {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        self * Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(integer.0))) })
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        unsafe { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        unsafe { [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))] }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut Word) {
        vst1_f32(to, vreinterpret_f32_f16(vcvt_f16_f32(self.0)));
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        unsafe { vmaxvq_f32(self.0) }
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }

    #[inline(always)]
    unsafe fn prefetch_for_write(address: *const u8) {
        asm!("prfm pstl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

impl Neon {
    #[inline(always)]
    fn bits(self) -> uint32x4_t {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        unsafe { vreinterpretq_u32_f32(self.0) }
    }

    #[inline(always)]
    fn from_bits(bits: uint32x4_t) -> Self {
        // SAFETY: every aarch64 CPU has NEON, and this touches no memory.
        Self(unsafe { vreinterpretq_f32_u32(bits) })
    }
}

/// `f32` products by lane, so that one load feeds four steps.
pub struct NeonF32;

// SAFETY: it needs only NEON and keeps the default constants. `load_lhs` reads one vector, which is a group.
unsafe impl Arithmetic for NeonF32 {
    type Vector = Neon;
    type Lhs = Neon;

    const ENCODING: Encoding = Encoding::F32;

    #[inline(always)]
    unsafe fn load_lhs(row: *const Word) -> Neon {
        Neon::load(row)
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: Neon, lhs: Neon, rhs: Neon) -> Neon {
        let lanes: [f32; 4] = std::mem::transmute(lhs.0);
        rhs.mul_add(Neon::splat(lanes[STEP as usize % 4]), sums)
    }
}

/// fp16 products by lane. The sums are fp16 too, so a register holds eight and the tile is 8 x 16.
pub struct NeonF16;

// SAFETY: it needs only NEON and fp16, which `with_features` enables. A panel has 16 columns, so its group is the 16
// vectors that 8 steps load. `store_encoded` writes two words.
unsafe impl Arithmetic for NeonF16 {
    type Vector = Neon;
    type Lhs = Neon;

    const ENCODING: Encoding = Encoding::F16;
    const STEPS: usize = 8;
    const WIDENS_TO: usize = 2;
    // Rounding in a run of 64 terms costs about as much as rounding the operands.
    const RUN_WORDS: usize = 32;

    #[target_feature(enable = "fp16")]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const Word) -> Neon {
        Neon::load(row)
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: Neon, lhs: Neon, rhs: Neon) -> Neon {
        Neon(multiply_add_lane::<STEP>(sums.0, rhs.0, lhs.0))
    }

    #[inline(always)]
    unsafe fn widen(sums: Neon, part: usize) -> Neon {
        let halves = vreinterpretq_f16_f32(sums.0);
        Neon(if part == 0 { vcvt_f32_f16(vget_low_f16(halves)) } else { vcvt_high_f32_f16(halves) })
    }

    #[inline(always)]
    unsafe fn store_encoded(values: Neon, to: *mut Word) {
        values.store_f16(to);
    }
}

/// `fmla` by lane, on registers that hold fp16.
///
/// # Safety
/// The CPU has the fp16 extension.
#[inline]
#[target_feature(enable = "fp16")]
fn multiply_add_lane<const LANE: i32>(sums: float32x4_t, rhs: float32x4_t, lhs: float32x4_t) -> float32x4_t {
    let sums = vreinterpretq_f16_f32(sums);
    let rhs = vreinterpretq_f16_f32(rhs);
    let lhs = vreinterpretq_f16_f32(lhs);
    vreinterpretq_f32_f16(vfmaq_laneq_f16::<LANE>(sums, rhs, lhs))
}

/// Dot products of four bytes, by lane.
pub struct NeonI8;

// SAFETY: it needs only NEON and dotprod, which `with_features` enables, and keeps the default constants. `load_lhs`
// reads one group, and `store_encoded` writes one word.
unsafe impl Arithmetic for NeonI8 {
    type Vector = Neon;
    type Lhs = Neon;
    const ENCODING: Encoding = Encoding::I8;

    #[target_feature(enable = "dotprod")]
    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const Word) -> Neon {
        Neon::load(row)
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: Neon, lhs: Neon, rhs: Neon) -> Neon {
        Neon(dot_lane::<STEP>(sums.0, rhs.0, lhs.0))
    }

    #[inline(always)]
    unsafe fn widen(sums: Neon, _part: usize) -> Neon {
        sums.integers_to_floats()
    }

    #[inline(always)]
    unsafe fn store_encoded(values: Neon, to: *mut Word) {
        let halves = vmovn_s32(vcvtnq_s32_f32(values.0));
        vst1_lane_s32::<0>(to.cast(), vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))));
    }
}

/// `sdot` by lane, which has no stable intrinsic. The registers hold `i32` sums and bytes.
///
/// # Safety
/// The CPU has the dotprod extension.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn dot_lane<const LANE: i32>(mut sums: float32x4_t, rhs: float32x4_t, lhs: float32x4_t) -> float32x4_t {
    asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
        inout(vreg) sums, in(vreg) rhs, in(vreg) lhs, const LANE % 4,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}
