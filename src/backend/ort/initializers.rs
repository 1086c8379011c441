//! Gives ONNX Runtime the weights of a cached bundle, which lie in its checkpoint's files, and those that adapters change.
//!
//! ONNX Runtime opens no file outside a graph's own folder, and a graph with its weights inside cannot pass
//! protobuf's limit of 2 GB. So each weight is handed over from our mapping, as an external initialiser.

use std::collections::HashSet;
use std::ffi::CString;
use std::fmt::Debug;

use anyhow::{Context, Result};
use bytemuck::Pod;
use half::{bf16, f16};
use ort::AsPointer;
use ort::session::Session;
use ort::session::builder::SessionBuilder;
use ort::value::{DynValue, DynValueRef, PrimitiveTensorElementType, Tensor, TensorRef};
use prost::Message;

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
            _ => {
                let decoded = Tensor::from_array((tensor.shape(), tensor.values().into_owned()))?;
                tensor.file().release();
                Ok(Self::Copy(decoded.into_dyn()))
            }
        }
    }

    fn of_type<T: PrimitiveTensorElementType + Pod + Debug>(tensor: &'a MappedTensor) -> ort::Result<Self> {
        if let Ok(values) = bytemuck::try_cast_slice::<u8, T>(tensor.bytes()) {
            return Ok(Self::View(TensorRef::from_array_view((tensor.shape(), values))?.into_dyn()));
        }
        // ONNX Runtime refuses a buffer from its own allocator here.
        let aligned: Vec<T> = bytemuck::pod_collect_to_vec(tensor.bytes());
        let copy = Tensor::from_array((tensor.shape(), aligned))?;
        tensor.file().release();
        Ok(Self::Copy(copy.into_dyn()))
    }

    fn ptr(&self) -> *const ort::sys::OrtValue {
        match self {
            Self::View(value) => value.ptr(),
            Self::Copy(value) => value.ptr(),
        }
    }
}

/// Makes a session of a component's stored graph, with its external tensors taken from `weights`.
#[allow(unsafe_code)]
pub fn commit_with_weights(
    mut builder: SessionBuilder,
    component: &Component,
    weights: &AdaptedTensors,
) -> Result<Session> {
    let mut model = component.stored_graph()?;
    let graph = model.graph.get_or_insert_default();
    // ONNX Runtime drops a tensor that no node reads, such as a codebook, and then refuses a value for it.
    let read: HashSet<&str> = graph.node.iter().flat_map(onnx::reads).collect();
    let mut names = Vec::new();
    let mut values = Vec::new();
    for tensor in &mut graph.initializer {
        if !onnx::is_external(tensor) || !read.contains(tensor.name.as_str()) {
            continue;
        }
        let name = weight_name(tensor);
        let weight = weights.base.get(name).with_context(|| format!("the weights lack the tensor `{name}`"))?;
        names.push(CString::new(tensor.name.as_str())?);
        values.push(match weights.changed_values(name) {
            Some(changed) => {
                // A narrower type would round the change away. The cast that follows one then does nothing.
                tensor.data_type = onnx::FLOAT;
                weights.base.release();
                Initializer::Copy(Tensor::from_array((weight.shape(), changed))?.into_dyn())
            }
            None => Initializer::new(weight)?,
        });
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
