//! Plain Rust vectors, for CPUs that have none of the tuned instruction sets.

use std::array::from_fn;

use super::arithmetic::Arithmetic;
use super::layout::Encoding;
use super::vector::{Vector, operators};

#[derive(Clone, Copy)]
pub struct Portable([f32; 4]);

#[inline(always)]
fn lanewise(operation: impl Fn(f32, f32) -> f32) -> impl Fn([f32; 4], [f32; 4]) -> [f32; 4] {
    move |left, right| from_fn(|lane| operation(left[lane], right[lane]))
}

operators!(Portable: lanewise(|a, b| a + b), lanewise(|a, b| a - b), lanewise(|a, b| a * b), lanewise(|a, b| a / b));

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_ROWS: usize = 4;

    unsafe fn compile<R>(work: impl FnOnce() -> R) -> R {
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
    fn times_power(self, whole: Self) -> Self {
        self * Self(whole.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.into_iter().sum()
    }

    #[inline(always)]
    fn zip(self, other: Self) -> [Self; 2] {
        [0, 2].map(|first| Self(from_fn(|lane| [self, other][lane % 2].0[first + lane / 2])))
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self.0.into_iter().fold(f32::MIN, f32::max)
    }
}

/// `f32` products on any vector whose broadcast from memory costs no more than a load.
pub struct Broadcast<V>(V);

impl<V: Vector> Arithmetic for Broadcast<V> {
    type Vector = V;
    type Lhs = *const f32;

    const ENCODING: Encoding = Encoding::F32;

    #[inline(always)]
    unsafe fn load_lhs(row: *const f32) -> *const f32 {
        row
    }

    #[inline(always)]
    unsafe fn accumulate<const STEP: i32>(sums: V, lhs: *const f32, rhs: V) -> V {
        V::splat(*lhs.add(STEP as usize)).mul_add(rhs, sums)
    }
}
