//! What a file of tensors is, for the message when it is given in the wrong place.

use crate::checkpoint::{TensorFile, adapter, embedding};
use crate::error::{Field, Message, message};

/// Parts of keys that only one family's denoiser has.
const OTHER_FAMILIES: [(&str, &str); 8] = [
    ("double_blocks.0.", "FLUX or a model like it"),
    ("single_transformer_blocks.0.", "FLUX or a model like it"),
    ("joint_blocks.0.", "Stable Diffusion 3"),
    ("context_embedder.", "Stable Diffusion 3 or another diffusion transformer"),
    ("cap_embedder.", "Lumina or Z-Image"),
    ("clip_txt_pooled_mapper.", "Stable Cascade"),
    ("time_mixer.", "a video model"),
    ("motion_modules.", "a motion module for AnimateDiff"),
];

/// The usual name of the models whose U-Net has such conditioning.
pub fn kind_of_context(width: usize, has_pooled: bool) -> &'static str {
    match width {
        _ if has_pooled => "SDXL",
        768 => "Stable Diffusion 1",
        1024 => "Stable Diffusion 2",
        _ => "a U-Net of another shape",
    }
}

/// Says what the file is and where it belongs, when `wanted` was asked for.
pub fn misplaced(file: &TensorFile, wanted: &str) -> Message {
    let has = |part: &str| file.keys().any(|key| key.contains(part));
    let path = file.path().display();
    let belongs = |kind: &str, field: Field| message!("{path} is {kind}, not {wanted}; give it to ", field);
    let needs_model = |kind: &str, field| message!(belongs(kind, field), ", and a whole model to ", Field::Model);
    let lacks_parts = |kind: &str| {
        message!(
            "{path} is {kind} alone, not {wanted}; name the folder of its whole pipeline, or a single file that has the U-Net, the text encoder and the autoencoder"
        )
    };
    if let Some(kind) = adapter::describe(file) {
        needs_model(&kind, Field::Lora)
    } else if let Some((_, kind)) = OTHER_FAMILIES.iter().find(|(part, _)| has(part)) {
        message!(
            "{path} is {kind}, which fewstep does not run; it runs Stable Diffusion 1 and 2 and SDXL, such as stabilityai/sd-turbo"
        )
    } else if has("input_hint_block.") || has("controlnet_cond_embedding.") {
        needs_model("a ControlNet", Field::ControlNet)
    } else if has("diffusion_model.input_blocks.") {
        belongs("a Stable Diffusion checkpoint", Field::Model)
    } else if has("down_blocks.0.resnets.0.time_emb_proj") || has("input_blocks.") {
        lacks_parts("a U-Net")
    } else if has("decoder.conv_in.") || has("decoder.layers.0.weight") || has("3.conv.0.weight") && has("1.weight") {
        needs_model("an autoencoder", Field::Vae)
    } else if has("token_embedding.") || has("embed_tokens.") || has("encoder.block.") {
        lacks_parts("a text encoder or a language model")
    } else if embedding::is_embedding(file) {
        needs_model("a textual inversion", Field::Embeddings)
    } else {
        let count = file.keys().count();
        let example = file.keys().next().map_or(String::new(), |key| format!(", such as `{key}`,"));
        message!(
            "{path} has {count} tensors{example} of a kind that is not known, and is not {wanted} of Stable Diffusion 1, 2 or XL; tools/export.py exports a network of your own"
        )
    }
}
