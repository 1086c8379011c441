//! What runs a network.

pub mod cpu;
mod options;
#[cfg(feature = "ort")]
pub mod ort;
#[cfg(not(feature = "ort"))]
#[path = "without_ort.rs"]
pub mod ort;

use anyhow::Result;

use crate::Progress;
use crate::bundle::Component;
use crate::bundle::onnx::Signature;

pub use options::{Backend, DeviceOptions, Precision};

/// The time that one layer took.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// The layer's name in the graph.
    pub name: String,
    /// Its kernel and shape.
    pub kind: String,
    /// Multiplies and adds, as a direct computation would need.
    pub operations: usize,
    /// The mean time for one image.
    pub milliseconds: f64,
}

/// A network that is ready to run at one image size.
pub trait Network {
    /// The first input and each output hold several images. The other inputs hold one value for all.
    fn run(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()>;

    /// The most images that one call to `run` takes.
    fn batch_size(&self) -> usize;
    /// The precision in use; never [`Precision::Auto`].
    fn precision(&self) -> Precision;
    /// The instructions or the library in use.
    fn device(&self) -> String;

    /// What each layer has cost since the last call, where the back end can tell.
    fn take_costs(&mut self) -> Vec<LayerCost> {
        Vec::new()
    }
}

/// Loads a network with this signature, for `count` images at a time.
pub fn load(
    network: &Component,
    signature: &Signature,
    count: usize,
    options: &DeviceOptions,
    progress: &Progress,
) -> Result<Box<dyn Network + Send>> {
    Ok(match options.backend {
        Backend::Cpu => Box::new(cpu::CpuNetwork::load(network, signature, options, progress)?),
        _ => ort::load(network, signature, count, options, progress)?,
    })
}
