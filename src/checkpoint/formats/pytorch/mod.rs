//! What `torch.save` writes: a pickle that describes tensors as views of storages, and the storages' bytes.
//!
//! A pickle is a program, and Python's `pickle` calls whatever it names. Here it is only parsed: the few names that
//! checkpoints use stand for plain records (`globals.rs`), and any other name is refused.

mod archive;
mod calls;
mod globals;
mod legacy;
mod objects;
mod state_dict;
mod unpickler;

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::header::{Header, Listed, damaged, printable, unsupported_type};
use crate::files::MappedFile;
use crate::tensor::{Layout, MappedTensor};
use objects::{Saved, Tensor, View};

pub fn recognises(bytes: &[u8]) -> bool {
    archive::recognises(bytes) || legacy::recognises(bytes)
}

pub fn read(file: &Arc<MappedFile>) -> Result<Header> {
    let Saved { pickle, storages } = if archive::recognises(file) { archive::read(file)? } else { legacy::read(file)? };
    let mut header = Header::default();
    for (key, tensor) in state_dict::flatten(&pickle)? {
        let listed = match tensor {
            Tensor::View(view) => {
                let storage = storages
                    .get(view.storage.key)
                    .ok_or_else(|| damaged(format_args!("it lacks the values of tensor `{}`", printable(&key))))?;
                Listed { shape: view.shape.clone(), tensor: map(file, storage, view) }
            }
            Tensor::Unreadable(kind) => Listed {
                shape: Vec::new(),
                tensor: Err(format!("is {kind}, which fewstep does not read; save it as a dense tensor on the CPU")),
            },
        };
        header.tensors.insert(key, listed);
    }
    Ok(header)
}

/// `storage` is where the view's storage lies in the file.
fn map(file: &Arc<MappedFile>, storage: &Range<usize>, view: &View) -> Result<MappedTensor, String> {
    let dtype = view.element.dtype.ok_or_else(|| unsupported_type(view.element.name))?;
    let offset = storage.start.saturating_add(view.offset.saturating_mul(view.element.size));
    let layout = Layout::strided(dtype, &view.shape, &view.strides);
    MappedTensor::with_layout(file, offset, layout, view.shape.clone())
        .filter(|tensor| offset + tensor.bytes().len() <= storage.end)
        .ok_or_else(|| {
            format!(
                "claims the shape {:?}, which is more than is stored for it; use another copy of the file",
                view.shape
            )
        })
}
