//! Where a graph that is being built gets its weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ndarray::ArrayViewD;
use tract_onnx::pb::TensorProto;

use crate::bundle::ComponentWriter;
use crate::sampler::Generator;
use crate::tensor::TensorMap;

/// The most weights in one tensor of a new network.
const LARGEST_NEW: usize = 1 << 28;
const REMEDY: &str = "check that they belong together, or fetch the model again";

/// A network's tensors, under the names that its graph will ask for.
#[derive(Clone)]
pub struct NamedTensors {
    /// What messages call their file.
    pub path: PathBuf,
    pub tensors: TensorMap,
    /// What messages call the source of the network's shape, such as `config.json`.
    pub config: &'static str,
    /// The matrices that are stored as `[inputs][outputs]`.
    pub transposed: Vec<&'static str>,
}

impl NamedTensors {
    pub fn new(path: &Path, tensors: TensorMap, config: &'static str) -> Self {
        Self { path: path.into(), tensors, config, transposed: Vec::new() }
    }

    /// Those of them that belong to one network.
    pub fn only(&self, belongs: impl Fn(&str) -> bool) -> Self {
        let tensors = self.tensors.renamed(|name| belongs(name).then(|| name.into()));
        Self { transposed: self.transposed.clone(), ..Self::new(&self.path, tensors, self.config) }
    }
}

pub enum WeightSource {
    Checkpoint {
        unread: NamedTensors,
        total: usize,
    },
    /// As PyTorch initialises layers. A bias takes the bound of the weights before it.
    Random {
        generator: Box<Generator>,
        bound: f32,
    },
    /// Norms that change nothing, and layers that give zero.
    Neutral,
}

impl WeightSource {
    pub fn checkpoint(named: NamedTensors) -> Self {
        Self::Checkpoint { total: named.tensors.len(), unread: named }
    }

    pub fn random(seed: u64) -> Self {
        Self::Random { generator: Box::new(Generator::new(seed)), bound: 0.0 }
    }

    /// How many tensors a checkpoint has.
    pub(super) fn total(&self) -> usize {
        if let Self::Checkpoint { total, .. } = self { *total } else { 0 }
    }

    pub(super) fn unread(&self) -> usize {
        if let Self::Checkpoint { unread, .. } = self { unread.tensors.len() } else { 0 }
    }

    /// Passes a tensor to `writer`. A checkpoint's must have this shape, apart from dimensions of 1.
    pub(super) fn write(&mut self, name: &str, shape: &[usize], writer: &mut ComponentWriter) -> Result<TensorProto> {
        let Self::Checkpoint { unread: NamedTensors { path, tensors, config, transposed }, .. } = self else {
            return writer.add_values(name, shape, &self.initial_values(name, shape)?);
        };
        let path = path.display();
        let tensor = tensors
            .remove(name)
            .with_context(|| format!("{path} has no tensor `{name}`, which {config} calls for; {REMEDY}"))?;
        let is_transposed = transposed.contains(&name);
        let stored_shape: Vec<usize> = if is_transposed { shape.iter().rev().copied().collect() } else { shape.into() };
        let is_long = |size: &&usize| **size != 1;
        ensure!(
            tensor.shape().iter().filter(is_long).eq(stored_shape.iter().filter(is_long)),
            "tensor `{name}` in {path} has shape {:?}, but {config} calls for {stored_shape:?}; {REMEDY}",
            tensor.shape()
        );
        if !is_transposed {
            return writer.add(name, shape, &tensor);
        }
        let stored = tensor.values();
        let values: Vec<f32> = ArrayViewD::from_shape(stored_shape, &stored)?.t().iter().copied().collect();
        writer.add_values(name, shape, &values)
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
        if let Self::Checkpoint { unread: NamedTensors { path, tensors, config, .. }, .. } = self
            && let Some((name, _)) = tensors.iter().next()
        {
            bail!("{} has a tensor `{name}` that {config} has no place for; {REMEDY}", path.display());
        }
        Ok(())
    }
}
