//! Tensors that lie in mapped files, in the type that they were stored in.
//!
//! Every file format is read into a [`TensorMap`], and so is a bundle. Nothing above this knows which it was.

mod dtype;
mod hash;
mod layout;
mod map;
mod mapped;
mod plain;
mod quantised;
mod summaries;

pub use dtype::DType;
pub use hash::WeightsHash;
pub use layout::Layout;
pub use map::TensorMap;
pub use mapped::{MappedTensor, all_finite};
pub use plain::PlainTensor;
pub use quantised::Quantisation;
