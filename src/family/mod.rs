//! One folder for each kind of model. `definition.rs` has the trait, and `registry.rs` the list.

mod catalogue;
mod common;
mod definition;
#[cfg(test)]
mod example;
mod onnx;
mod registry;
mod stable_diffusion;
mod unconditional;

pub use common::autoencoder::AutoencoderFiles;
pub use common::diffusers_writer::write_diffusers;
pub use definition::{Condition, Conditioning, Encoders, Fact, Family};
pub use registry::{build, locate, of};
pub use unconditional::Untrained;
