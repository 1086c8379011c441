//! The names of a bundle's files, components and ports that more than one part of the crate relies on.
//! A family may add its own.

use crate::sampler::Variance;

// Files and folders.
pub const MANIFEST: &str = "fewstep.json";
/// The denoiser's configuration in diffusers, if it came from there.
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const SECOND_TOKENIZER: &str = "tokenizer_2.json";
/// The folder for files that were made from the bundle for one kind of machine.
pub const PACKED: &str = "packed";
/// The folder for the state of a training run.
pub const TRAINING: &str = "training";
pub const SOURCES_EXTENSION: &str = "sources";

// Components.
pub const DENOISER: &str = "denoiser";
pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const TEXT_ENCODER: &str = "text";
pub const SECOND_TEXT_ENCODER: &str = "text_2";
/// The part of a ControlNet that reads its picture. The rest is in the denoiser.
pub const CONTROL_ENCODER: &str = "control";

// Ports.
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";
/// The text encoder's input.
pub const TOKENS: &str = "tokens";
/// The text encoder's output, which the denoiser attends to.
pub const CONTEXT: &str = "context";
/// The embedding of the guidance scale, for a denoiser that was distilled with its guidance.
pub const GUIDANCE: &str = "timestep_cond";
/// What an inpainting denoiser is told: 1 where to repaint, and the latent of the picture without that part.
pub const MASK: &str = "mask";
pub const MASKED_LATENT: &str = "masked_latent";
/// The control encoder's output, and what a ControlNet's effect is multiplied by.
pub const CONTROL: &str = "control";
pub const CONTROL_STRENGTH: &str = "control_strength";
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
    format!("{component}.{SOURCES_EXTENSION}")
}

/// The denoiser's output for a variance head. The names of the head's nodes and tensors start with it too.
pub fn head_output(head: Variance) -> String {
    format!("variance_head_{head}")
}
