//! A bundle's weights, mapped.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use memmap2::Mmap;
use tract_onnx::pb::TensorProto;

use super::{WEIGHTS, files, onnx};

pub struct Weights(Mmap);

impl Weights {
    pub(super) fn open(path: &Path) -> Result<Self> {
        files::map(path).map(Self)
    }

    /// The values of one of the graph's external tensors.
    pub fn values(&self, tensor: &TensorProto) -> Result<&[f32]> {
        let (_, len) = onnx::shape(tensor)?;
        let values = || {
            let is_ours = tensor.data_type == onnx::FLOAT && onnx::external_field(tensor, "location")? == WEIGHTS;
            let offset: usize = onnx::external_field(tensor, "offset").filter(|_| is_ours)?.parse().ok()?;
            bytemuck::try_cast_slice(self.0.get(offset..)?.get(..4 * len)?).ok()
        };
        values().with_context(|| format!("tensor `{}` is not an aligned run of f32 within {WEIGHTS}", tensor.name))
    }

    pub(super) fn hash(&self, tensors: &[TensorProto]) -> Result<String> {
        let mut hash = WeightsHash::default();
        for tensor in tensors.iter().filter(|tensor| onnx::is_external(tensor)) {
            hash.add(&tensor.name, self.values(tensor)?);
        }
        Ok(hash.finish())
    }
}

/// Covers names and values but not order or shape, so it outlives changes to the exporter.
#[derive(Default)]
pub(super) struct WeightsHash(BTreeMap<String, blake3::Hash>);

impl WeightsHash {
    pub fn add(&mut self, name: &str, values: &[f32]) {
        self.0.insert(name.into(), blake3::hash(bytemuck::cast_slice(values)));
    }

    pub fn finish(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, hash) in &self.0 {
            hasher.update(name.as_bytes()).update(&[0]).update(hash.as_bytes());
        }
        hasher.finalize().to_hex().to_string()
    }
}
