//! Turns an ONNX graph into a program, whoever exported it.
//!
//! `select` chooses the fused operators, and `schedule` groups them into segments. That program can be differentiated.
//! One for inference then goes through `sensitivity`, `single_head`, `activations` and `grids`.

mod activations;
mod grids;
mod passes;
mod schedule;
mod select;
mod sensitivity;
mod single_head;

pub use passes::{COMPILER_REVISION, compile, compile_for_inference};
pub use schedule::Compiled;
