//! A network's weights, mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result};
use memmap2::Mmap;
use tract_onnx::pb::TensorProto;

use super::{files, onnx};

pub struct Weights {
    file: Mmap,
    /// Each tensor's bytes, and its shape.
    tensors: BTreeMap<String, (Range<usize>, Vec<usize>)>,
}

impl Weights {
    /// Checks that each external one of a graph's tensors lies within the file.
    pub(super) fn new(file: Mmap, name: &str, initializers: &[TensorProto]) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in initializers.iter().filter(|tensor| onnx::is_external(tensor)) {
            let (shape, len) = onnx::shape(tensor)?;
            let bytes = || {
                let is_ours = tensor.data_type == onnx::FLOAT && onnx::external_field(tensor, "location")? == name;
                let offset: usize = onnx::external_field(tensor, "offset").filter(|_| is_ours)?.parse().ok()?;
                bytemuck::try_cast_slice::<u8, f32>(file.get(offset..)?.get(..4 * len)?)
                    .ok()
                    .map(|_| offset..offset + 4 * len)
            };
            let bytes = bytes()
                .with_context(|| format!("tensor `{}` is not an aligned run of f32 within {name}", tensor.name))?;
            tensors.insert(tensor.name.clone(), (bytes, shape));
        }
        Ok(Self { file, tensors })
    }

    /// A tensor's values, which are none if the graph has no such external tensor.
    pub fn values(&self, name: &str) -> &[f32] {
        self.tensors.get(name).map_or(&[], |(bytes, _)| bytemuck::cast_slice(&self.file[bytes.clone()]))
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.tensors.iter().map(|(name, (_, shape))| (name.as_str(), &shape[..]))
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        self.tensors.get(name).map_or(&[], |(_, shape)| shape)
    }

    /// Takes what has been read out of the process's memory. It can still be read again.
    pub fn release(&self) {
        files::release(&self.file, 0..self.file.len());
    }

    pub(super) fn hash(&self) -> String {
        let mut hash = WeightsHash::default();
        for name in self.tensors.keys() {
            hash.add(name, self.values(name));
            self.release();
        }
        hash.finish()
    }
}

/// Covers names and values but not order or shape, so it outlives changes to the exporter.
#[derive(Default)]
pub struct WeightsHash(BTreeMap<String, blake3::Hash>);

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
