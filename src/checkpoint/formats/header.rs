//! What a file of any format says that it holds.

use std::collections::BTreeMap;

use anyhow::anyhow;

use crate::tensor::MappedTensor;

/// SDXL has about 2,500.
pub const MOST_TENSORS: usize = 1 << 16;
pub const MOST_AXES: usize = 16;
/// In bytes.
pub const LONGEST_KEY: usize = 512;

#[derive(Default)]
pub struct Header {
    pub tensors: BTreeMap<String, Listed>,
    pub metadata: BTreeMap<String, String>,
}

/// One of a file's tensors.
pub struct Listed {
    pub shape: Vec<usize>,
    /// The error is why it cannot be read, and what to do, as words that follow its name. It is kept for whoever asks
    /// for this tensor, since files hold many that no network needs.
    pub tensor: Result<MappedTensor, String>,
}

/// The error of a tensor whose number type is not read.
pub fn unsupported_type(name: impl std::fmt::Display) -> String {
    format!("has the type {name}, which fewstep does not read; use a copy of the model in another type, such as fp16")
}

/// The error of a file that breaks its format's rules, or makes claims that no model's file does.
pub fn damaged(cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow!("{cause}; delete it and fetch it again, or use another copy of the model")
}

/// A name from a file as a message may quote it: short, and with nothing that a terminal would obey.
pub fn printable(name: &str) -> String {
    name.escape_debug().take(120).collect()
}
