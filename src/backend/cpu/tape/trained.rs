//! Which tensors and which maps get gradients.

use std::collections::{BTreeMap, HashSet};

use crate::backend::cpu::compile::Compiled;
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::program::Program;
use crate::backend::cpu::weight::{Form, Weight};
use crate::bundle::onnx;
use crate::tensor::TensorMap;

/// The gradients to compute.
pub struct TapeOptions<'a> {
    /// Whether to train the tensor of this name.
    pub is_trained: &'a dyn Fn(&str) -> bool,
    /// Whether the tape sums and keeps their gradients. If not, only filters are trained, and their gradients are
    /// passed to `Parameters::receive`.
    pub keeps_gradients: bool,
    /// Whether the network's inputs get gradients.
    pub input_gradients: bool,
    /// Images whose gradients are summed.
    pub batch_size: usize,
    /// Bytes for feature maps. Fewer images go into a pass to fit, and then maps are computed twice.
    pub memory_budget: usize,
}

/// The length of each tensor that is trained, by its name.
pub type Trained = BTreeMap<String, usize>;

pub fn is_trained(weight: &Weight, trained: &Trained) -> bool {
    weight.name().is_some_and(|name| trained.contains_key(name))
}

/// The tensors that the options ask for, less those with a use whose gradient is not computed.
pub fn trained_tensors(compiled: &Compiled, stored: &TensorMap, options: &TapeOptions) -> Trained {
    let stock_nodes = compiled.model.graph.iter().flat_map(|graph| &graph.node);
    let mut excluded: HashSet<&str> = stock_nodes.flat_map(onnx::reads).collect();
    let mut trained = Trained::new();
    for weight in compiled.program.weights() {
        let Some(name) = weight.name() else { continue };
        let Some(tensor) = stored.get(name) else { continue };
        let has_gradient = match &weight.form {
            Form::Table(_) => false,
            Form::Filters(_) => true,
            // A shorter tensor has a value for each group of channels.
            Form::Channels(counts) => options.keeps_gradients && counts.iter().sum::<usize>() == tensor.len(),
        };
        if has_gradient && (options.is_trained)(name) {
            trained.insert(name.into(), tensor.len());
        } else {
            excluded.insert(name);
        }
    }
    trained.retain(|name, _| !excluded.contains(name.as_str()));
    trained
}

/// For each map, whether it depends on something that gets a gradient.
pub fn requires_grad(program: &Program, trained: &Trained, input_gradients: bool) -> Vec<bool> {
    let mut requires_grad = vec![false; program.maps.len()];
    for step in &program.steps {
        requires_grad[step.output] = input_gradients && matches!(step.op, Op::Import(_))
            || step.op.weights().iter().any(|weight| is_trained(weight, trained))
            || step.op.inputs().iter().any(|&map| requires_grad[map]);
    }
    requires_grad
}
