//! All that the compiler learns from a network's weights. It holds for every image size, so a new size reads no weights,
//! and a bundle that has only packs compiles too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tract_onnx::pb::TensorProto;

use super::schedule::Compiled;
use super::sensitivity;
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::ops::conv::{ConvOp, WeightTraits};
use crate::bundle::onnx;
use crate::kernels::Compact;
use crate::tensor::{DType, TensorMap};

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// For each convolution and linear layer, by its step's name and its weights'.
    layers: BTreeMap<String, WeightTraits>,
    /// The weights that tract reads. They are stored beside the JSON.
    #[serde(skip)]
    pub stock_weights: Vec<TensorProto>,
}

impl Findings {
    /// Marks the layers of a program, puts the weights that tract reads into its graph, and records both.
    pub fn examine(compiled: &mut Compiled, stored: &TensorMap) -> Self {
        sensitivity::mark(&mut compiled.program, stored);
        let mut findings = Self::default();
        for step in &mut compiled.program.steps {
            let Op::Conv(op) = &mut step.op else { continue };
            op.traits.grid = grid(op, stored);
            findings.layers.insert(layer_key(&step.name, op), op.traits);
        }
        compiled.embed_stock_weights(stored);
        let initializers = compiled.model.graph.iter().flat_map(|graph| &graph.initializer);
        findings.stock_weights = initializers.filter(|tensor| stored.get(&tensor.name).is_some()).cloned().collect();
        findings
    }

    /// Does to a program of another size what [`Self::examine`] would. `None` if it reads some weight in another way.
    pub fn apply(&self, compiled: &mut Compiled) -> Option<()> {
        for step in &mut compiled.program.steps {
            if let Op::Conv(op) = &mut step.op {
                op.traits = *self.layers.get(&layer_key(&step.name, op))?;
            }
        }
        let initializers = &mut compiled.model.graph.get_or_insert_default().initializer;
        for tensor in initializers.iter_mut().filter(|tensor| onnx::is_external(tensor)) {
            *tensor = self.stock_weights.iter().find(|stock| stock.name == tensor.name)?.clone();
        }
        Some(())
    }
}

/// Other exporters may give several nodes one name, or several layers the same weights.
fn layer_key(step: &str, op: &ConvOp) -> String {
    format!("{step} {}", op.weights.name().unwrap_or_default())
}

/// The storage that keeps a quantised file's few bits. Its groups must be those of the pack, which run along the inputs.
fn grid(op: &ConvOp, stored: &TensorMap) -> Option<Compact> {
    let DType::Quantised(quantisation) = stored.get(op.weights.name()?)?.dtype() else { return None };
    let grid = quantisation.even_grid();
    let filters = &op.conv.filters;
    let is_aligned = filters.inputs.iter().all(|count| count.is_multiple_of(grid.group));
    let is_plain = filters.kernel == [1, 1] && !filters.transposed && op.weights.projection.is_none();
    (is_aligned && is_plain).then(|| Compact::on_grid(grid.bits, grid.group))
}
