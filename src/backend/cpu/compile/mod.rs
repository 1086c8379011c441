//! Turns an ONNX graph into a program, whoever exported it.
//!
//! `select` chooses the fused operators, and `schedule` groups them into segments. That program can be differentiated.
//! One for inference is then given the `findings` about its weights, and goes through `single_head` and `activations`.

mod activations;
mod findings;
mod passes;
mod schedule;
mod select;
mod sensitivity;
mod single_head;

pub use findings::Findings;
pub use passes::{COMPILER_REVISION, ForInference, compile, compile_for_inference};
pub use schedule::Compiled;
