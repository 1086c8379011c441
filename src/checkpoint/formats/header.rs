//! What a file of any format says that it holds.

use std::collections::BTreeMap;

use crate::tensor::MappedTensor;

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
