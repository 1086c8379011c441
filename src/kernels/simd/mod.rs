//! The two traits that kernels are written in, and their implementations for each instruction set.

mod arithmetic;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
pub mod x86;

pub use arithmetic::{Arithmetic, LHS_WORDS};
pub use vector::{Accuracy, Vector};
