//! Tensors that lie in mapped files, in the type that they were stored in.
//!
//! Every file format is read into a [`TensorMap`], and so is a bundle. Nothing above this knows which it was.

mod dtype;
mod hash;
mod map;
mod mapped;

pub use dtype::DType;
pub use hash::WeightsHash;
pub use map::TensorMap;
pub use mapped::{MappedTensor, all_finite};
