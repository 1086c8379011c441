//! The names of a bundle's files, components and ports that more than one part of the crate relies on.
//! A family may add its own.

use crate::sampler::Variance;

// Files and folders.
pub const MANIFEST: &str = "fewstep.json";
/// The denoiser's configuration in diffusers, if it came from there.
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The folder for files that were made from the bundle for one kind of machine.
pub const PACKED: &str = "packed";
/// The folder for the state of a training run.
pub const TRAINING: &str = "training";

// Components.
pub const DENOISER: &str = "denoiser";
pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const TEXT_ENCODER: &str = "text";
pub const SECOND_TEXT_ENCODER: &str = "text_2";

// Ports.
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";
/// The text encoder's input.
pub const TOKENS: &str = "tokens";
/// The text encoder's output, which the denoiser attends to.
pub const CONTEXT: &str = "context";
/// The autoencoder's two sides.
pub const IMAGE: &str = "image";
pub const LATENT: &str = "latent";

/// The tensor among a quantised decoder's weights that holds its codes.
pub const CODEBOOK: &str = "quantize.embedding.weight";

pub fn graph_file(component: &str) -> String {
    format!("{component}.onnx")
}

pub fn weights_file(component: &str) -> String {
    format!("{component}.weights")
}

/// The list of the files outside a cached bundle that a component's weights lie in.
pub fn sources_file(component: &str) -> String {
    format!("{component}.sources")
}

/// The denoiser's output for a variance head. The names of the head's nodes and tensors start with it too.
pub fn head_output(head: Variance) -> String {
    format!("variance_head_{head}")
}
