//! The formats that tensors are saved in. Each reader lists a mapped file's tensors, and reads none of their values.
//!
//! The files come from strangers. So nothing is allocated for a count or a length that a file only claims, and the
//! limits in `header.rs` and beside each reader bound the time and the memory that one can take.

mod cursor;
mod gguf;
mod header;
mod pytorch;
mod safetensors;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};

use crate::files::MappedFile;
pub use header::{Header, Listed};

pub fn read_header(file: &Arc<MappedFile>) -> Result<Header> {
    let cannot_read = |format: &str| format!("cannot read the {format} file {}", file.path().display());
    if gguf::recognises(file) {
        gguf::read(file).with_context(|| cannot_read("GGUF"))
    } else if pytorch::recognises(file) {
        pytorch::read(file).with_context(|| cannot_read("PyTorch"))
    } else {
        // It has no signature.
        safetensors::read(file)
    }
}
