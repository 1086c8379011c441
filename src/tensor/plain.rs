//! A tensor in the form that ONNX and other programs take: contiguous, and in f32, fp16 or bf16.

use std::borrow::Cow;

use half::{bf16, f16};

use super::dtype::DType;
use super::mapped::MappedTensor;

pub struct PlainTensor<'a> {
    pub dtype: DType,
    pub bytes: Cow<'a, [u8]>,
}

impl<'a> PlainTensor<'a> {
    /// A tensor that is not plain already is converted to the narrowest type that holds each of its values exactly, so
    /// its hash stays the same.
    pub fn new(tensor: &'a MappedTensor) -> Self {
        if tensor.is_plain() {
            return Self { dtype: tensor.dtype(), bytes: tensor.bytes().into() };
        }
        let values = tensor.values();
        if values.iter().all(|&value| f16::from_f32(value).to_f32() == value) {
            let bytes = values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect();
            Self { dtype: DType::F16, bytes }
        } else if values.iter().all(|&value| bf16::from_f32(value).to_f32() == value) {
            let bytes = values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
            Self { dtype: DType::Bf16, bytes }
        } else {
            Self { dtype: DType::F32, bytes: bytemuck::cast_slice(&values).to_vec().into() }
        }
    }
}
