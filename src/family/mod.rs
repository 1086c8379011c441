//! One folder for each kind of model. `definition.rs` has the trait, and `registry.rs` the list.

mod catalogue;
mod common;
mod definition;
#[cfg(test)]
mod example;
mod onnx;
mod prompt;
mod registry;
mod stable_diffusion;
mod unconditional;

pub use catalogue::{KnownModel, full_name};
pub use common::autoencoder::AutoencoderFiles;
pub use common::control_net::ControlNetFiles;
pub use common::diffusers_writer::write_diffusers;
pub use common::single_file::misplaced;
pub use definition::{Condition, Conditioning, Encoders, Fact, Family, Prepared};
pub use registry::{build, locate, of};
pub use unconditional::Untrained;
