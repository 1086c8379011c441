//! The hot loops. Slices in, slices out.
//!
//! Each kernel is written once, over [`vector::Vector`] and [`arithmetic::Arithmetic`]; an
//! instruction set adds a register tile and nothing else. The safe entry points check every length
//! before they hand out raw pointers, so the `unsafe` code below them may rely on those checks.
//! No result depends on the number of threads.

// Whole functions here are unsafe for one stated reason; a block for each pointer would bury it.
#![allow(unsafe_code, unsafe_op_in_unsafe_fn)]
// Register tiles are indexed so that the compiler unrolls them and keeps them in registers.
#![allow(clippy::needless_range_loop)]

mod arithmetic;
mod attention;
mod balance;
mod buffer;
mod columns;
mod conv;
mod direct;
mod engine;
mod epilogue;
mod filters;
mod gemm;
pub mod gradient;
mod heads;
mod layer_norm;
mod layout;
mod narrow;
#[cfg(target_arch = "aarch64")]
mod neon;
mod norm;
mod pointwise;
mod pool;
mod portable;
mod prologue;
mod resample;
mod sharpness;
mod sync;
mod vector;
mod winograd;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(test)]
mod reference;
#[cfg(test)]
mod tests;

pub use attention::Attention;
pub use buffer::{AlignedBuffer, padded};
pub use conv::Conv;
pub use engine::{Engine, InstructionSet, level2_cache_bytes};
pub use epilogue::Output;
pub use filters::{Algorithm, Filters, Unpacked};
pub use layer_norm::layer_norm;
pub use layout::{Encoding, Layout};
pub use norm::{group_norm_affine, measure, measured_len};
pub use pointwise::{Activation, Part, Pointwise};
pub use pool::Pool;
pub use prologue::{Input, Source};
pub use resample::resample;
