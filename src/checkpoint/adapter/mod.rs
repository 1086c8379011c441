//! Adapters: small files that change some of a model's weights. They are LoRA (Hu et al. 2022) and its relatives.
//!
//! An [`Adapter`] names a file (`file`), whose keys say which layer each tensor is for (`keys`). A layer's tensors
//! become a change to its weights (`layer`, `delta`), and `matching` finds those weights in a model. An [`AdapterSet`]
//! holds several adapters at their strengths, as [`WeightChanges`] for each component, which a back end applies.

mod changes;
mod config;
mod delta;
mod file;
mod keys;
mod kind;
mod layer;
mod matching;
mod matrix;
mod set;
mod source;
mod write;

pub use changes::{AdaptedTensors, WeightChanges};
pub use kind::describe;
pub use matrix::Factors;
pub use set::AdapterSet;
pub use source::Adapter;
pub use write::{TrainedLayer, write};
