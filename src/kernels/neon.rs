//! NEON. Its `half` is IEEE fp16, which Armv8.2 cores multiply at twice the rate of `f32`.

use std::arch::aarch64::*;
use std::arch::asm;

use super::arithmetic::Arithmetic;
use super::layout::Encoding;
use super::vector::{Vector, operators};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

operators!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

// SAFETY (each block): every aarch64 CPU has NEON.
impl Vector for Neon {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 8;

    #[inline(never)]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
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

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { vmaxq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(unsafe { vminq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn times_power(self, whole: Self) -> Self {
        self * Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(whole.0))) })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        unsafe { vaddvq_f32(self.0) }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        unsafe { [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))] }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut f32) {
        vst1_f32(to, vreinterpret_f32_f16(vcvt_f16_f32(self.0)));
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        unsafe { vmaxvq_f32(self.0) }
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }

    #[inline(always)]
    unsafe fn prefetch_to_write(address: *const u8) {
        asm!("prfm pstl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// `f32` products by lane, so that one load feeds four steps.
pub struct NeonF32;

impl Arithmetic for NeonF32 {
    type Vector = Neon;
    type Lhs = Neon;

    const ENCODING: Encoding = Encoding::F32;

    #[inline(always)]
    unsafe fn load_lhs(row: *const f32) -> Neon {
        Neon::load(row)
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: Neon, lhs: Neon, rhs: Neon) -> Neon {
        let lanes: [f32; 4] = std::mem::transmute(lhs.0);
        rhs.mul_add(Neon::splat(lanes[STEP as usize % 4]), sums)
    }
}

/// fp16 products by lane.
pub struct NeonF16;

impl Arithmetic for NeonF16 {
    type Vector = Neon;
    type Lhs = Neon;

    const ENCODING: Encoding = Encoding::F16;
    const STEPS: usize = 8;
    const WIDENS_TO: usize = 2;
    // Rounding in a run of 64 terms costs about as much as rounding the operands.
    const RUN_WORDS: usize = 32;

    #[target_feature(enable = "fp16")]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const f32) -> Neon {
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
    unsafe fn store_encoded(values: Neon, to: *mut f32) {
        values.store_halves(to);
    }
}

#[inline]
#[target_feature(enable = "fp16")]
fn multiply_add_lane<const LANE: i32>(sums: float32x4_t, rhs: float32x4_t, lhs: float32x4_t) -> float32x4_t {
    let [sums, rhs, lhs] = [vreinterpretq_f16_f32(sums), vreinterpretq_f16_f32(rhs), vreinterpretq_f16_f32(lhs)];
    vreinterpretq_f32_f16(vfmaq_laneq_f16::<LANE>(sums, rhs, lhs))
}

/// Dot products of four bytes, by lane.
pub struct NeonBytes;

impl Arithmetic for NeonBytes {
    type Vector = Neon;
    type Lhs = Neon;
    const ENCODING: Encoding = Encoding::I8;

    #[target_feature(enable = "dotprod")]
    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn load_lhs(row: *const f32) -> Neon {
        Neon::load(row)
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: Neon, lhs: Neon, rhs: Neon) -> Neon {
        Neon(dot_lane::<STEP>(sums.0, rhs.0, lhs.0))
    }

    #[inline(always)]
    unsafe fn widen(sums: Neon, _part: usize) -> Neon {
        Neon(vcvtq_f32_s32(vreinterpretq_s32_f32(sums.0)))
    }

    #[inline(always)]
    unsafe fn store_encoded(values: Neon, to: *mut f32) {
        let halves = vmovn_s32(vcvtnq_s32_f32(values.0));
        vst1_lane_s32::<0>(to.cast(), vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))));
    }
}

/// `sdot` has no stable intrinsic.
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
