//! A component that runs on ONNX Runtime.

use anyhow::Result;

use super::binding::Binding;
use super::engines::EngineFolder;
use super::loader::Loader;
use super::log;
use crate::backend::network::Network;
use crate::backend::options::{Backend, DeviceOptions, Precision};
use crate::bundle::{Component, Input, Output, Signature, names};
use crate::checkpoint::adapter::WeightChanges;
use crate::progress::Progress;
use crate::tensor::TensorMap;

struct OrtNetwork {
    binding: Binding,
    precision: Precision,
    device: String,
    /// The session may have been given views on these. They are declared after it, so they are dropped after it.
    _weights: TensorMap,
}

/// Starts a component with these changes merged into its weights, for about `count` images at a time.
pub fn load(
    component: &Component,
    changes: &WeightChanges,
    signature: &Signature,
    count: usize,
    options: &DeviceOptions,
    progress: &Progress,
) -> Result<Box<dyn Network + Send>> {
    let loader = Loader::new(component, changes, signature, count, options)?;
    let binding = if options.backend == Backend::Tensorrt {
        let engine = EngineFolder::find(&component.folder, &loader.engine_name()?)?;
        loader.start_with_engine(engine, progress)?
    } else {
        loader.start()?
    };
    Ok(Box::new(OrtNetwork {
        binding,
        precision: loader.precision,
        device: loader.runtime.to_string(),
        _weights: loader.weights.base,
    }))
}

/// Builds a TensorRT engine for this machine's GPU and `count` images at a time, in the bundle.
pub fn pack_tensorrt(
    component: &Component,
    signature: &Signature,
    count: usize,
    precision: Precision,
    progress: &Progress,
) -> Result<()> {
    let options = DeviceOptions { backend: Backend::Tensorrt, precision, ..Default::default() };
    options.check()?;
    let loader = Loader::new(component, &WeightChanges::default(), signature, count, &options)?;
    let engine = EngineFolder::within(&component.folder.join(names::PACKED), &loader.engine_name()?)?;
    loader.start_with_engine(engine, progress).map(drop)
}

impl Network for OrtNetwork {
    fn run(&mut self, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        log::with_logged_reasons(|| self.binding.run(inputs, outputs))
    }

    fn batch_size(&self) -> usize {
        self.binding.batch_size()
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn device(&self) -> String {
        self.device.clone()
    }
}
