//! What the back ends on ONNX Runtime answer in a build without them.

use anyhow::{Result, bail};

use super::network::Network;
use super::options::{Backend, DeviceOptions, Precision};
use crate::bundle::{Component, Signature};
use crate::checkpoint::adapter::WeightChanges;
use crate::error::{Field, message};
use crate::progress::Progress;

fn refuse<T>(backend: Backend) -> Result<T> {
    bail!(message!(Field::Backend, " {backend} needs the `ort` feature, which this fewstep was built without"))
}

pub fn probe(backend: Backend) -> Result<String> {
    refuse(backend)
}

pub fn pack_tensorrt(_: &Component, _: &Signature, _: usize, _: Precision, _: &Progress) -> Result<()> {
    refuse(Backend::Tensorrt)
}

pub fn load(
    _: &Component,
    _: &WeightChanges,
    _: &Signature,
    _: usize,
    options: &DeviceOptions,
    _: &Progress,
) -> Result<Box<dyn Network + Send>> {
    refuse(options.backend)
}
