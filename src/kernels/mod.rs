//! The hot loops. Slices in, slices out.
//!
//! Each kernel is written once, generic over [`simd::Vector`] or [`simd::Arithmetic`]. An instruction set adds only
//! implementations of those traits. No result depends on the number of threads.
//!
//! # Terms
//! - A *feature map* is stored as `[height][width][padded(channels)]`, with zeros in the padding.
//! - A matrix product multiplies *rows* (its left operand) by a *panel* (a strip of its right operand, as wide as the
//!   register tile). Its *depth* is the length of the sums, which BLAS calls K.
//! - An *encoded* operand is in the number format that the product takes, and is stored in [`layout::Word`]s.
//! - A *prologue* is applied to a kernel's input as it is read, and an *epilogue* to its output as it is written.
//!
//! # How the unsafe code is arranged
//! A safe entry point checks every length, picks the instruction set with a macro from `dispatch`, and runs tasks on
//! the [`Pool`]. The tasks work through raw pointers and rely on those checks. In the contracts:
//! - "The CPU supports `V`" means that it has the features that `V::with_features` enables, and likewise for `A`.
//! - Pointers need only the alignment of `f32`. Lengths and strides count floats or words, not bytes.
//! - Memory that a function writes must not be accessed by another thread during the call, and must not overlap the
//!   function's other arguments.
//! - Every buffer is a slice of `f32`, so reading a part that no kernel has written gives wrong numbers at worst.
//!
//! Code that runs inside `with_features` is `#[inline(always)]`, closures included, because only inlined code gets the
//! target features. For the same reason it loops by index where other code would use `map`.

// An unsafe function's contract covers its whole body. A block for each pointer offset would bury the arithmetic.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]
#![deny(clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]
// Register tiles are indexed so that the compiler unrolls them and keeps them in registers.
#![allow(clippy::needless_range_loop)]

mod activation;
mod attention;
mod buffer;
mod conv;
mod dispatch;
mod encode;
mod engine;
mod gemm;
pub mod gradient;
mod heads;
mod layer_norm;
mod layout;
mod norm;
mod pointer;
mod pointwise;
mod pool;
mod prologue;
mod quantise;
mod resample;
mod scratch;
mod sharpness;
mod simd;
mod softmax;
mod split;
mod sync;
mod transpose;

#[cfg(test)]
mod tests;

pub use activation::Nonlinearity;
pub use attention::{Attention, Qkv};
pub use buffer::{AlignedBuffer, padded};
pub use conv::{
    Algorithm, Branch, Compact, Conv, Filters, LowRankChange, Output, PackedFilters, Panels, UnpackedWeights,
};
pub use engine::{Engine, InstructionSet, level2_cache_bytes};
pub use layer_norm::{layer_norm, layer_norm_gradient};
pub use layout::{Encoding, Layout};
pub use norm::{compute_moments, group_norm_affine, moments_len};
pub use pointwise::{ChannelSlice, Pointwise};
pub use pool::Pool;
pub use prologue::{Input, InputMap};
pub use resample::resample;
