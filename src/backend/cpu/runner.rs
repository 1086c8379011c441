//! The graph in tract: stock operators, and a node of ours for each segment.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::ModelProto;
use tract_onnx::tract_hir::internal::*;

use super::lock;
use super::machine::Machine;
use super::program::SEGMENT_OPERATOR;
use crate::bundle::{Bundle, onnx};

pub struct Runner {
    state: TypedSimpleState,
    shape: [usize; 4],
    stock_operators: String,
}

impl Runner {
    pub fn new(
        mut model: ModelProto,
        bundle: &Bundle,
        shape: [usize; 3],
        machine: &Arc<Mutex<Machine>>,
    ) -> Result<Self> {
        let graph = model.graph.get_or_insert_default();
        // Only the weights of operators that are not fused are left, and tract copies those.
        for tensor in graph.initializer.iter_mut().filter(|tensor| onnx::is_external(tensor)) {
            *tensor =
                onnx::tensor(&tensor.name, onnx::FLOAT, &onnx::shape(tensor)?.0, bundle.weights()?.values(tensor)?);
        }
        let stock: BTreeSet<&str> =
            graph.node.iter().map(|node| node.op_type.as_str()).filter(|&op| op != SEGMENT_OPERATOR).collect();
        let stock_operators = stock.into_iter().collect::<Vec<_>>().join(", ");
        let segments: Vec<String> =
            graph.node.iter().filter(|node| node.op_type == SEGMENT_OPERATOR).map(|node| node.name.clone()).collect();

        let build = || -> Result<TypedSimpleState> {
            let mut parsed = tract_onnx::onnx().model_for_proto_model(&model)?;
            for (index, name) in segments.iter().enumerate() {
                let exports = lock(machine).program().segments[index].exports.clone();
                let node = parsed.node_id_by_name(name)?;
                parsed.node_mut(node).op = expand(SegmentNode { index, exports, machine: Arc::clone(machine) });
            }
            parsed.into_optimized()?.into_runnable()?.spawn()
        };
        let state = build().context("the CPU back end cannot run this graph; --backend ort may")?;
        Ok(Self { state, shape: [1, shape[0], shape[1], shape[2]], stock_operators })
    }

    /// The kinds of operator that are not fused.
    pub fn stock_operators(&self) -> &str {
        &self.stock_operators
    }

    pub fn run(&mut self, sample: &[f32], timestep: f32, prediction: &mut [f32]) -> Result<()> {
        let outputs =
            self.state.run(tvec![Tensor::from_shape(&self.shape, sample)?.into(), tensor1(&[timestep]).into()])?;
        ensure!(
            outputs[0].shape() == self.shape,
            "the network returns the shape {:?} for an input of {:?}",
            outputs[0].shape(),
            self.shape
        );
        prediction.copy_from_slice(outputs[0].try_as_plain_ram()?.as_slice()?);
        Ok(())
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
        let imports: TVec<&[f32]> =
            inputs[1..].iter().map(|input| input.try_as_plain_ram()?.as_slice()).collect::<Result<_>>()?;
        let mut machine = lock(&self.machine);
        machine.run(self.index, &imports);
        let mut outputs = tvec![tensor0(0f32).into()];
        for (map, shape) in &self.exports {
            let mut tensor = Tensor::zero::<f32>(shape)?;
            machine.export(*map, tensor.try_as_plain_ram_mut()?.as_slice_mut()?);
            outputs.push(tensor.into());
        }
        Ok(outputs)
    }
}
