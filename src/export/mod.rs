//! Writing a bundle's components: building a graph from a checkpoint's tensors, importing someone else's graph, and
//! changing a bundle into another.

mod attention;
mod builder;
pub mod head;
pub mod import;
mod import_weights;
mod layers;
mod merge;
mod weight_source;

pub use attention::Qkv;
pub use builder::{Builder, Graph, Value};
pub use layers::{Activation, Bias, Conv2d, GroupNorm, checkpoint_shape};
pub use merge::merge_adapters;
pub use weight_source::{NamedTensors, WeightSource};

/// Raise this when the same checkpoint is exported to other graphs or settings, so that cached bundles are made again.
pub const REVISION: u8 = 5;
