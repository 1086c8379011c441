//! The graph in tract: stock operators, and a node of ours for each segment.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tract_onnx::pb::ModelProto;
use tract_onnx::tract_hir::internal::*;

use super::guard::{guarded, unguarded};
use super::lock;
use super::machine::Machine;
use super::program::SEGMENT_OPERATOR;
use crate::bundle::Component;
use crate::bundle::onnx::{self, Signature};

pub struct Runner {
    state: TypedSimpleState,
    shapes: Vec<Vec<usize>>,
    stock_operators: String,
}

pub fn floats(value: &TValue) -> Result<&[f32]> {
    value.try_as_plain_ram()?.as_slice()
}

/// Puts the weights of the operators that are not fused into the graph, since tract copies those.
pub fn with_weights(mut model: ModelProto, network: &Component) -> Result<ModelProto> {
    let graph = model.graph.get_or_insert_default();
    if graph.initializer.iter().any(onnx::is_external) {
        let weights = network.weights()?;
        for tensor in graph.initializer.iter_mut().filter(|tensor| onnx::is_external(tensor)) {
            *tensor =
                onnx::tensor(&tensor.name, onnx::FLOAT, weights.shape(&tensor.name), weights.values(&tensor.name));
        }
    }
    Ok(model)
}

impl Runner {
    /// `model` is [`with_weights`]. `machine` runs its segments, if it has any.
    pub fn new(mut model: ModelProto, signature: &Signature, machine: Option<&Arc<Mutex<Machine>>>) -> Result<Self> {
        let graph = model.graph.get_or_insert_default();
        let stock: BTreeSet<&str> =
            graph.node.iter().map(|node| node.op_type.as_str()).filter(|&op| op != SEGMENT_OPERATOR).collect();
        let stock_operators = stock.into_iter().collect::<Vec<_>>().join(", ");
        let segments: Vec<String> =
            graph.node.iter().filter(|node| node.op_type == SEGMENT_OPERATOR).map(|node| node.name.clone()).collect();

        let build = || -> Result<TypedSimpleState> {
            let mut parsed = tract_onnx::onnx().model_for_proto_model(&model)?;
            for ((index, name), machine) in segments.iter().enumerate().zip(machine.into_iter().cycle()) {
                let exports = lock(machine).program().segments[index].exports.clone();
                let node = parsed.node_id_by_name(name)?;
                parsed.node_mut(node).op = expand(SegmentNode { index, exports, machine: Arc::clone(machine) });
            }
            parsed.into_optimized()?.into_runnable()?.spawn()
        };
        let state = guarded(build).context("the CPU back end cannot run this graph; --backend ort may")?;
        let shapes = signature.inputs.iter().map(|(_, shape)| [&[1], &shape[..]].concat()).collect();
        Ok(Self { state, shapes, stock_operators })
    }

    /// The kinds of operator that are not fused.
    pub fn stock_operators(&self) -> &str {
        &self.stock_operators
    }

    /// The outputs for one image's inputs.
    pub fn run(&mut self, inputs: &[&[f32]]) -> Result<TVec<TValue>> {
        let tensors =
            self.shapes.iter().zip(inputs).map(|(shape, values)| Ok(Tensor::from_shape(shape, values)?.into()));
        let tensors = tensors.collect::<Result<_>>()?;
        guarded(|| self.state.run(tensors))
    }
}

/// A segment. Its first input and output are a token that keeps the segments in order, since they
/// share memory that tract does not see.
#[derive(Clone)]
struct SegmentNode {
    index: usize,
    exports: Vec<(usize, Vec<usize>)>,
    machine: Arc<Mutex<Machine>>,
}

impl SegmentNode {
    fn output_shapes(&self) -> impl Iterator<Item = &[usize]> {
        [&[][..]].into_iter().chain(self.exports.iter().map(|(_, shape)| &shape[..]))
    }
}

impl std::fmt::Debug for SegmentNode {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "segment {}", self.index)
    }
}

impl PartialEq for SegmentNode {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && Arc::ptr_eq(&self.machine, &other.machine)
    }
}

impl Eq for SegmentNode {}

impl Expansion for SegmentNode {
    fn name(&self) -> StaticName {
        SEGMENT_OPERATOR.into()
    }

    fn nboutputs(&self) -> Result<usize> {
        Ok(1 + self.exports.len())
    }

    fn rules<'r, 'p: 'r, 's: 'r>(
        &'s self,
        solver: &mut Solver<'r>,
        _inputs: &'p [TensorProxy],
        outputs: &'p [TensorProxy],
    ) -> InferenceResult {
        for (output, shape) in outputs.iter().zip(self.output_shapes()) {
            solver.equals(&output.datum_type, f32::datum_type())?;
            solver.equals(&output.shape, ShapeFactoid::from(shape))?;
        }
        Ok(())
    }

    fn wire(&self, name: &str, model: &mut TypedModel, inputs: &[OutletId]) -> Result<TVec<OutletId>> {
        model.wire_node(name, self.clone(), inputs)
    }

    fn runs_out_of_plan(&self) -> bool {
        false
    }
}

impl Op for SegmentNode {
    fn name(&self) -> StaticName {
        SEGMENT_OPERATOR.into()
    }

    op_as_typed_op!();
}

impl TypedOp for SegmentNode {
    as_op!();

    fn output_facts(&self, _inputs: &[&TypedFact]) -> Result<TVec<TypedFact>> {
        Ok(self.output_shapes().map(f32::fact).collect())
    }
}

impl EvalOp for SegmentNode {
    not_out_of_plan!();

    fn eval(&self, _context: &EvalContext, inputs: TVec<TValue>) -> Result<TVec<TValue>> {
        let imports: TVec<&[f32]> = inputs[1..].iter().map(floats).collect::<Result<_>>()?;
        let mut machine = lock(&self.machine);
        unguarded(|| machine.run(self.index, &imports));
        let mut outputs = tvec![tensor0(0f32).into()];
        for (map, shape) in &self.exports {
            let mut tensor = Tensor::zero::<f32>(shape)?;
            machine.export(*map, tensor.try_as_plain_ram_mut()?.as_slice_mut()?);
            outputs.push(tensor.into());
        }
        Ok(outputs)
    }
}
