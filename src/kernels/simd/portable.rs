//! Plain Rust vectors, for CPUs that have none of the tuned instruction sets.

use std::array::from_fn;

use super::arithmetic::Arithmetic;
use super::vector::{Vector, bit_operations, operators};
use crate::kernels::layout::{Encoding, Word};

#[derive(Clone, Copy)]
pub struct Portable([f32; 4]);

#[inline(always)]
fn lanewise(operation: impl Fn(f32, f32) -> f32) -> impl Fn([f32; 4], [f32; 4]) -> [f32; 4] {
    move |left, right| from_fn(|lane| operation(left[lane], right[lane]))
}

operators!(Portable: lanewise(|a, b| a + b), lanewise(|a, b| a - b), lanewise(|a, b| a * b), lanewise(|a, b| a / b));

// SAFETY: this is plain Rust, which every CPU runs. Loads and stores move a `[f32; 4]`, which is aligned as `f32` is.
unsafe impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 4;

    unsafe fn with_features<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<[f32; 4]>().read())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; 4]>().write(self.0);
    }

    bit_operations! {
        shifted_left: |value, bits| Self(value.0.map(|lane| f32::from_bits(lane.to_bits() << bits))),
        shifted_right: |value, bits| Self(value.0.map(|lane| f32::from_bits(lane.to_bits() >> bits))),
        masked: |value, mask| Self(value.0.map(|lane| f32::from_bits(lane.to_bits() & mask))),
        or: |first, second| Self(lanewise(|a, b| f32::from_bits(a.to_bits() | b.to_bits()))(first.0, second.0)),
        integers_to_floats: |value| Self(value.0.map(|lane| lane.to_bits() as i32 as f32)),
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(lanewise(|a, b| if a > b { a } else { b })(self.0, other.0))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(lanewise(|a, b| if a < b { a } else { b })(self.0, other.0))
    }

    #[inline(always)]
    fn scale_by_exp2(self, integer: Self) -> Self {
        self * Self(integer.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(always)]
    fn reduce_sum(self) -> f32 {
        self.0.into_iter().sum()
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let Self(a) = self;
        let Self(b) = other;
        [Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]])]
    }

    #[inline(always)]
    fn reduce_max(self) -> f32 {
        self.0.into_iter().fold(f32::MIN, f32::max)
    }
}

/// `f32` products on any vector whose broadcast from memory costs no more than a load.
pub struct BroadcastF32<V>(V);

// SAFETY: it uses only `V`'s instructions and the default constants, so a panel has at most 32 columns. A step reads
// one of the four words of its group.
unsafe impl<V: Vector> Arithmetic for BroadcastF32<V> {
    type Vector = V;
    type Lhs = *const Word;

    const ENCODING: Encoding = Encoding::F32;

    #[inline(always)]
    unsafe fn load_lhs(row: *const Word) -> *const Word {
        row
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: V, lhs: *const Word, rhs: V) -> V {
        V::splat(*lhs.add(STEP as usize)).mul_add(rhs, sums)
    }
}
