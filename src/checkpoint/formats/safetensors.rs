//! The safetensors format: the length of a JSON header, the header, and the tensors' bytes.

use std::sync::Arc;

use anyhow::{Context, Result};
use safetensors::{Dtype, SafeTensors};

use super::header::{Header, Listed, unsupported_type};
use crate::files::MappedFile;
use crate::tensor::{DType, MappedTensor};

/// A file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: usize = 8;

pub fn read(file: &Arc<MappedFile>) -> Result<Header> {
    let failure = || {
        let path = file.path().display();
        format!("{path} is cut short or is not a safetensors, PyTorch or GGUF file; delete it and fetch it again")
    };
    let (header_len, stored) = SafeTensors::read_metadata(file).with_context(failure)?;
    let mut header = Header::default();
    header.metadata.extend(stored.metadata().clone().unwrap_or_default());
    for (key, info) in stored.tensors() {
        let offset = LENGTH_BYTES + header_len + info.data_offsets.0;
        let tensor = match dtype(info.dtype) {
            Some(dtype) => Ok(MappedTensor::new(file, offset, dtype, info.shape.clone()).with_context(failure)?),
            None => Err(unsupported_type(info.dtype)),
        };
        header.tensors.insert(key, Listed { shape: info.shape.clone(), tensor });
    }
    Ok(header)
}

fn dtype(stored: Dtype) -> Option<DType> {
    Some(match stored {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::Bf16,
        Dtype::F64 => DType::F64,
        Dtype::F8_E4M3 => DType::F8E4M3,
        Dtype::F8_E5M2 => DType::F8E5M2,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::BOOL => DType::Bool,
        _ => return None,
    })
}
