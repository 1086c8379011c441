//! What runs a network: our own kernels, or ONNX Runtime.

pub mod cpu;
mod device;
mod network;
mod options;
#[cfg(feature = "ort")]
pub mod ort;
#[cfg(not(feature = "ort"))]
#[path = "without_ort.rs"]
pub mod ort;
mod threads;

pub use device::{CpuInfo, Device};
pub use network::{LayerCost, Network};
pub use options::{Backend, DeviceOptions, Precision};
