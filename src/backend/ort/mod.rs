//! The back ends that run on ONNX Runtime, which is loaded at run time. None falls back to the CPU.

mod attention;
mod binding;
mod builder;
mod engines;
mod half;
mod initializers;
mod library;
mod loader;
mod log;
mod network;
mod providers;

pub use builder::probe;
pub use network::{load, pack_tensorrt};
