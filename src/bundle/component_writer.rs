//! Writes one component, a tensor at a time.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use prost::Message;
use tract_onnx::pb::{ModelProto, TensorProto};

use super::component::Sources;
use super::manifest::{ComponentInfo, WrittenComponent};
use super::onnx::{self, Location};
use super::ports::Ports;
use super::{names, stored_weights};
use crate::files;
use crate::tensor::{DType, MappedTensor, PlainTensor, TensorMap, WeightsHash, all_finite};

/// Each tensor starts on a cache line.
const ALIGNMENT: usize = 64;
/// A source stays open while its model is loaded, and an ONNX model may have a file for each of its tensors. Those of
/// any further files are copied.
const MOST_SOURCES: usize = 32;

/// What becomes of a tensor that is already in a file.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    /// It is copied as a [`PlainTensor`], so the bundle can be moved. This is for all that users get.
    Copy,
    /// The graph points to where it lies. This is for the cache alone.
    Refer,
}

pub struct ComponentWriter {
    name: String,
    folder: PathBuf,
    storage: Storage,
    weights: File,
    weights_len: usize,
    sources: Sources,
    /// The `location` of each file that has been met, by the path that it was opened at.
    locations: HashMap<PathBuf, Option<String>>,
    parameters: usize,
    hash: WeightsHash,
    /// What to say when a write fails.
    failure: String,
}

impl ComponentWriter {
    pub(super) fn new(name: &str, folder: &Path, storage: Storage, failure: String) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            folder: folder.into(),
            storage,
            weights: File::create(folder.join(names::weights_file(name))).with_context(|| failure.clone())?,
            weights_len: 0,
            sources: Sources::new(),
            locations: HashMap::new(),
            parameters: 0,
            hash: WeightsHash::default(),
            failure,
        })
    }

    /// Stores a tensor from another file under this name and shape, and returns its initialiser.
    pub fn add(&mut self, name: &str, shape: &[usize], tensor: &MappedTensor) -> Result<TensorProto> {
        let summary = tensor.summary();
        if !summary.is_finite {
            return Err(not_finite(name, &tensor.values()));
        }
        self.hash.add(name, summary.hash);
        self.parameters += tensor.len();
        let initializer = match self.refer_to(tensor.file().path()) {
            Some(file) => {
                let location = Location { file, offset: tensor.offset() };
                if tensor.is_plain() {
                    onnx::external_tensor(name, tensor.dtype(), shape, location)
                } else {
                    onnx::encoded_tensor(name, tensor.layout(), shape, location)?
                }
            }
            None => {
                let plain = PlainTensor::new(tensor);
                onnx::external_tensor(name, plain.dtype, shape, self.append(&plain.bytes)?)
            }
        };
        tensor.file().release();
        Ok(initializer)
    }

    /// Stores a tensor that has been computed, and returns its initialiser.
    pub fn add_values(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Result<TensorProto> {
        if !all_finite(values) {
            return Err(not_finite(name, values));
        }
        self.hash.add_values(name, values);
        self.parameters += values.len();
        let location = self.append(bytemuck::cast_slice(values))?;
        Ok(onnx::external_tensor(name, DType::F32, shape, location))
    }

    /// Stores each external tensor of another component's graph. `change` may give one new values.
    pub fn add_all<'a>(
        &mut self,
        model: &mut ModelProto,
        weights: &TensorMap,
        mut change: impl FnMut(&str, &MappedTensor) -> Result<Option<Cow<'a, [f32]>>>,
    ) -> Result<()> {
        let initializers = &mut model.graph.get_or_insert_default().initializer;
        for initializer in initializers.iter_mut().filter(|tensor| onnx::is_external(tensor)) {
            let name = &initializer.name;
            let tensor = weights.get(name).with_context(|| format!("the weights lack the tensor `{name}`"))?;
            *initializer = match change(name, tensor)? {
                Some(values) => self.add_values(name, tensor.shape(), &values)?,
                None => self.add(name, tensor.shape(), tensor)?,
            };
            weights.release();
        }
        Ok(())
    }

    /// The `location` that stands for a file, or `None` if its tensors are to be copied.
    fn refer_to(&mut self, path: &Path) -> Option<String> {
        if self.storage == Storage::Copy {
            return None;
        }
        let location = self.locations.entry(path.into()).or_insert_with(|| {
            if self.sources.len() == MOST_SOURCES {
                return None;
            }
            // JSON holds only paths that are text.
            let whole = path.canonicalize().ok().filter(|whole| whole.to_str().is_some())?;
            let location = format!("source-{}", self.sources.len());
            self.sources.insert(location.clone(), whole);
            Some(location)
        });
        location.clone()
    }

    fn append(&mut self, bytes: &[u8]) -> Result<Location> {
        let location = Location { file: names::weights_file(&self.name), offset: self.weights_len };
        let padded_len = bytes.len().next_multiple_of(ALIGNMENT);
        for part in [bytes, &[0; ALIGNMENT][..padded_len - bytes.len()]] {
            self.weights.write_all(part).with_context(|| self.failure.clone())?;
        }
        self.weights_len += padded_len;
        Ok(location)
    }

    /// Writes the graph whose tensors these are.
    pub fn finish(self, mut model: ModelProto, ports: Ports) -> Result<WrittenComponent> {
        self.weights.sync_all().with_context(|| self.failure.clone())?;
        if !self.sources.is_empty() {
            let path = self.folder.join(names::sources_file(&self.name));
            files::write_bytes(&path, serde_json::to_vec_pretty(&self.sources)?)?;
        }
        stored_weights::add_casts(model.graph.get_or_insert_default());
        files::write_bytes(&self.folder.join(names::graph_file(&self.name)), model.encode_to_vec())?;
        let info = ComponentInfo { weights_hash: self.hash.finish(), ports };
        Ok(WrittenComponent { name: self.name, info, parameters: self.parameters })
    }
}

fn not_finite(name: &str, values: &[f32]) -> anyhow::Error {
    let value = values.iter().find(|value| !value.is_finite()).unwrap_or(&f32::NAN);
    anyhow!(
        "tensor `{name}` holds {value}; the weights are damaged or their training diverged, so use another checkpoint"
    )
}
