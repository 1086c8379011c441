//! The formats that tensors are saved in. Each reader lists a mapped file's tensors, and reads none of their values.

mod header;
mod safetensors;

use std::sync::Arc;

use anyhow::Result;

use crate::files::MappedFile;
pub use header::{Header, Listed};

pub fn read_header(file: &Arc<MappedFile>) -> Result<Header> {
    safetensors::read(file)
}
