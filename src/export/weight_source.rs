//! Where a graph that is being built gets its weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tract_onnx::pb::TensorProto;

use crate::bundle::ComponentWriter;
use crate::checkpoint::KeyNames;
use crate::checkpoint::safetensors::SafetensorsFile;
use crate::sampler::Generator;
use crate::tensor::TensorMap;

/// The most weights in one tensor of a new network.
const LARGEST_NEW: usize = 1 << 28;

pub enum WeightSource {
    Checkpoint {
        /// What messages call the tensors' file.
        path: PathBuf,
        unread: TensorMap,
        total: usize,
    },
    /// As PyTorch initialises layers. A bias takes the bound of the weights before it.
    Random { generator: Box<Generator>, bound: f32 },
    /// Norms that change nothing, and layers that give zero.
    Neutral,
}

impl WeightSource {
    /// Tensors from a file of any format, under the names that the graph will ask for.
    pub fn checkpoint(path: &Path, tensors: TensorMap) -> Self {
        Self::Checkpoint { path: path.into(), total: tensors.len(), unread: tensors }
    }

    /// Those tensors of a safetensors file that belong to the network.
    pub fn safetensors(path: &Path, keys: KeyNames, belongs: impl Fn(&str) -> bool) -> Result<Self> {
        let rename = |key: &str| Some(keys.translate(key)).filter(|name| belongs(name));
        Ok(Self::checkpoint(path, SafetensorsFile::open(path)?.tensors(rename)?))
    }

    pub fn random(seed: u64) -> Self {
        Self::Random { generator: Box::new(Generator::new(seed)), bound: 0.0 }
    }

    /// How many tensors a checkpoint has.
    pub(super) fn total(&self) -> usize {
        if let Self::Checkpoint { total, .. } = self { *total } else { 0 }
    }

    pub(super) fn unread(&self) -> usize {
        if let Self::Checkpoint { unread, .. } = self { unread.len() } else { 0 }
    }

    /// Passes a tensor to `writer`. A checkpoint's must have this shape, apart from dimensions of 1.
    pub(super) fn write(&mut self, name: &str, shape: &[usize], writer: &mut ComponentWriter) -> Result<TensorProto> {
        let Self::Checkpoint { path, unread, .. } = self else {
            return writer.add_values(name, shape, &self.initial_values(name, shape)?);
        };
        let path = path.display();
        let tensor = unread.remove(name).with_context(|| {
            format!("{path} has no tensor `{name}`, which config.json calls for; check that the two belong together")
        })?;
        let is_long = |size: &&usize| **size != 1;
        ensure!(
            tensor.shape().iter().filter(is_long).eq(shape.iter().filter(is_long)),
            "tensor `{name}` in {path} has shape {:?}, but config.json calls for {shape:?}; check that the two belong together",
            tensor.shape()
        );
        writer.add(name, shape, &tensor)
    }

    fn initial_values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        ensure!(
            len <= LARGEST_NEW,
            "tensor `{name}` would have the shape {shape:?}, which is more than {LARGEST_NEW} weights"
        );
        let is_norm = name.contains("norm");
        let is_weight = name.ends_with(".weight");
        let mut values = vec![if is_norm && is_weight { 1.0 } else { 0.0 }; len];
        match self {
            Self::Random { generator, .. } if name == "time_proj.weight" => generator.fill(&mut values),
            Self::Random { generator, bound } if !is_norm => {
                if is_weight {
                    // One over the root of the fan-in.
                    *bound = (shape[0] as f32 / len as f32).sqrt();
                }
                values.fill_with(|| (2.0 * generator.uniform() - 1.0) * *bound);
            }
            _ => {}
        }
        Ok(values)
    }

    /// Fails if a tensor is left over, since the network that was built is then not the trained one.
    pub(super) fn check_all_read(&self) -> Result<()> {
        if let Self::Checkpoint { path, unread, .. } = self
            && let Some((name, _)) = unread.iter().next()
        {
            bail!(
                "{} has a tensor `{name}` that config.json has no place for; check that the two belong together",
                path.display()
            );
        }
        Ok(())
    }
}
