//! The graph in tract: stock operators, and a node of ours for each segment.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tract_onnx::pb::ModelProto;
use tract_onnx::tract_hir::internal::*;

use super::executor::{Executor, lock};
use super::guard;
use super::program::{Export, SEGMENT_OPERATOR};
use crate::bundle::{Signature, Values};
use crate::error::{Field, message};

pub struct Runner {
    state: TypedSimpleState,
    input_shapes: Vec<Vec<usize>>,
    stock_operators: String,
}

pub fn floats(value: &TValue) -> Result<&[f32]> {
    value.try_as_plain_ram()?.as_slice()
}

pub fn values(value: &TValue) -> Result<Values<'_>> {
    Ok(match value.datum_type() {
        DatumType::I64 => Values::I64(value.try_as_plain_ram()?.as_slice::<i64>()?.into()),
        _ => Values::F32(floats(value)?.into()),
    })
}

impl Runner {
    /// `model` must hold the weights that it reads. `executor` runs its segments, if it has any.
    pub fn new(model: ModelProto, signature: &Signature, executor: Option<&Arc<Mutex<Executor>>>) -> Result<Self> {
        let nodes = || model.graph.iter().flat_map(|graph| &graph.node);
        let stock: BTreeSet<&str> =
            nodes().map(|node| node.op_type.as_str()).filter(|&op| op != SEGMENT_OPERATOR).collect();
        let build = || -> Result<TypedSimpleState> {
            let mut parsed = tract_onnx::onnx().model_for_proto_model(&model)?;
            for (index, node) in nodes().filter(|node| node.op_type == SEGMENT_OPERATOR).enumerate() {
                let executor = Arc::clone(executor.context("nothing runs its segments")?);
                let segment = lock(&executor).program.segments.get(index).map(|segment| segment.exports.clone());
                let exports = segment.with_context(|| format!("it has an operator {SEGMENT_OPERATOR} of its own"))?;
                let id = parsed.node_id_by_name(&node.name)?;
                parsed.node_mut(id).op = expand(SegmentNode { index, exports, executor });
            }
            parsed.into_optimized()?.into_runnable()?.spawn()
        };
        let refusal = || message!("the CPU back end cannot run this graph; ", Field::Backend, " ort may");
        Ok(Self {
            state: guard::tract(build).with_context(refusal)?,
            input_shapes: signature.inputs.iter().map(|input| input.batch_shape(1)).collect(),
            stock_operators: stock.into_iter().collect::<Vec<_>>().join(", "),
        })
    }

    /// The kinds of operator that are not fused.
    pub fn stock_operators(&self) -> &str {
        &self.stock_operators
    }

    /// The outputs for one image's inputs, both in the graph's order.
    pub fn run(&mut self, inputs: &[Values]) -> Result<TVec<TValue>> {
        let mut tensors = TVec::new();
        for (shape, values) in self.input_shapes.iter().zip(inputs) {
            let tensor = match values {
                Values::F32(values) => Tensor::from_shape(shape, values)?,
                Values::I64(values) => Tensor::from_shape(shape, values)?,
            };
            tensors.push(tensor.into());
        }
        guard::tract(|| self.state.run(tensors))
    }
}

/// A segment. Its first input and output are a token that keeps the segments in order, since they
/// share memory that tract does not see.
#[derive(Clone)]
struct SegmentNode {
    index: usize,
    exports: Vec<Export>,
    executor: Arc<Mutex<Executor>>,
}

impl SegmentNode {
    fn output_shapes(&self) -> impl Iterator<Item = &[usize]> {
        let token_shape: &[usize] = &[];
        [token_shape].into_iter().chain(self.exports.iter().map(|export| &export.shape[..]))
    }
}

impl std::fmt::Debug for SegmentNode {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "segment {}", self.index)
    }
}

impl PartialEq for SegmentNode {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index && Arc::ptr_eq(&self.executor, &other.executor)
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
        let imports: TVec<Values> = inputs.iter().skip(1).map(values).collect::<Result<_>>()?;
        let mut executor = lock(&self.executor);
        guard::own_code(|| {
            executor.run_segment(self.index, &imports)?;
            let token = tensor0(0f32);
            let mut outputs = tvec![token.into()];
            for Export { map, shape } in &self.exports {
                let mut tensor = Tensor::zero::<f32>(shape)?;
                executor.export(*map, tensor.try_as_plain_ram_mut()?.as_slice_mut()?);
                outputs.push(tensor.into());
            }
            Ok(outputs)
        })
    }
}
