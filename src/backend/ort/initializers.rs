//! Gives ONNX Runtime the weights of a cached bundle, which lie in its checkpoint's files, those that adapters change,
//! and those of an fp16 graph.
//!
//! ONNX Runtime opens no file outside a graph's own folder, and a graph with its weights inside cannot pass
//! protobuf's limit of 2 GB. So each weight is handed over from our mapping, as an external initialiser.

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt::Debug;

use ::half::vec::HalfFloatVecExt;
use ::half::{bf16, f16};
use anyhow::{Context, Result};
use bytemuck::Pod;
use ort::AsPointer;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::value::{DynValue, DynValueRef, PrimitiveTensorElementType, Tensor, TensorRef};
use prost::Message;
use tract_onnx::pb::{ModelProto, TensorProto};

use super::half;
use crate::bundle::{Component, onnx, weight_name};
use crate::checkpoint::adapter::AdaptedTensors;
use crate::tensor::{DType, MappedTensor};

/// A weight as ONNX Runtime takes it.
enum Initializer<'a> {
    View(DynValueRef<'a>),
    /// For a tensor that is changed, or is not aligned in its file. That may be all of them, so they cannot go into the graph.
    Copy(DynValue),
}

impl<'a> Initializer<'a> {
    fn new(tensor: &'a MappedTensor) -> ort::Result<Self> {
        match tensor.dtype() {
            DType::F32 if tensor.is_plain() => Self::of_type::<f32>(tensor),
            DType::F16 if tensor.is_plain() => Self::of_type::<f16>(tensor),
            DType::Bf16 if tensor.is_plain() => Self::of_type::<bf16>(tensor),
            // The graph declares any other as `f32`.
            _ => Self::copy(tensor, tensor.values().into_owned()),
        }
    }

    /// Values that have been made from `tensor`. ONNX Runtime refuses a buffer from its own allocator here.
    fn copy<T: PrimitiveTensorElementType + Clone + Debug + 'static>(
        tensor: &MappedTensor,
        values: Vec<T>,
    ) -> ort::Result<Self> {
        tensor.file().release();
        Ok(Self::Copy(Tensor::from_array((tensor.shape(), values))?.into_dyn()))
    }

    fn of_type<T: PrimitiveTensorElementType + Pod + Debug>(tensor: &'a MappedTensor) -> ort::Result<Self> {
        if let Ok(values) = bytemuck::try_cast_slice::<u8, T>(tensor.bytes()) {
            return Ok(Self::View(TensorRef::from_array_view((tensor.shape(), values))?.into_dyn()));
        }
        Self::copy(tensor, bytemuck::pod_collect_to_vec::<u8, T>(tensor.bytes()))
    }

    fn ptr(&self) -> *const ort::sys::OrtValue {
        match self {
            Self::View(value) => value.ptr(),
            Self::Copy(value) => value.ptr(),
        }
    }
}

/// Makes a session of a component's stored graph, with its external tensors taken from `weights`.
pub fn commit_as_stored(builder: SessionBuilder, component: &Component, weights: &AdaptedTensors) -> Result<Session> {
    commit(builder, component.stored_graph()?, |tensor| {
        let name = weight_name(tensor);
        let weight = find(weights, name)?;
        let Some(changed) = weights.changed_values(name) else { return Ok(Initializer::new(weight)?) };
        // A narrower type would round the change away. The cast that follows one then does nothing.
        tensor.data_type = onnx::FLOAT;
        Ok(Initializer::copy(weight, changed)?)
    })
}

/// Makes a session of a graph from [`half::convert`]. A weight that is stored in the type that it is read in is not copied.
pub fn commit_converted(builder: SessionBuilder, model: ModelProto, weights: &AdaptedTensors) -> Result<Session> {
    let mut scratch = Vec::new();
    commit(builder, model, |tensor| {
        let name = half::weight_name(tensor);
        let weight = find(weights, name)?;
        let wanted = if tensor.data_type == onnx::FLOAT16 { DType::F16 } else { DType::F32 };
        if weight.dtype() == wanted && weight.is_plain() && !weights.changes.affects(name) {
            return Ok(Initializer::new(weight)?);
        }
        let values = weights.values_in(name, &mut scratch);
        Ok(match wanted {
            DType::F16 => Initializer::copy(weight, Vec::<f16>::from_f32_slice(values)),
            _ => Initializer::copy(weight, values.to_vec()),
        }?)
    })
}

fn find<'a>(weights: &'a AdaptedTensors, name: &str) -> Result<&'a MappedTensor> {
    weights.base.get(name).with_context(|| format!("the weights lack the tensor `{name}`"))
}

/// `provide` gives the value of each external tensor, and may change the type that it is declared in.
#[allow(unsafe_code)]
fn commit<'a>(
    mut builder: SessionBuilder,
    mut model: ModelProto,
    mut provide: impl FnMut(&mut TensorProto) -> Result<Initializer<'a>>,
) -> Result<Session> {
    let graph = model.graph.get_or_insert_default();
    // ONNX Runtime drops a tensor that no node reads, such as a codebook, and then refuses a value for it.
    let read: HashSet<&str> = graph.node.iter().flat_map(onnx::reads).collect();
    let mut names = Vec::new();
    let mut values = Vec::new();
    for tensor in &mut graph.initializer {
        if onnx::is_external(tensor) && read.contains(tensor.name.as_str()) {
            names.push(CString::new(tensor.name.as_str())?);
            values.push(provide(tensor)?);
        }
    }
    let name_pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    let value_pointers: Vec<_> = values.iter().map(Initializer::ptr).collect();
    // The `ort` crate's own call takes only owned values, and would keep each for as long as the session lives.
    //
    // SAFETY: `builder` is live and ours alone. Both arrays hold `values.len()` pointers, to terminated strings and to
    // live values. ONNX Runtime only reads the values, and needs them until the session has been made, when it has
    // its own copies. `values`, and through them the mappings, outlive that, and the builder is not used afterwards.
    // The status comes straight from the API, and is given away once.
    unsafe {
        let add = ort::api().AddExternalInitializers;
        let status = add(builder.ptr_mut(), name_pointers.as_ptr(), value_pointers.as_ptr(), values.len());
        ort::Error::result_from_status(status)?;
    }
    Ok(builder.commit_from_memory(&model.encode_to_vec())?)
}
