//! What a file of tensors is, for the message when it is given in the wrong place.

use super::embedding;
use super::tensor_file::TensorFile;
use crate::error::{Field, Message, message};

/// What is wanted of the file that is given as the model.
pub const MODEL: &str = "a whole model";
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

/// Says that the file is `kind` and not `wanted`, and that it goes with a model as `field`.
pub fn belongs_beside_model(file: &TensorFile, kind: &str, wanted: &str, field: Field) -> Message {
    let path = file.path().display();
    message!("{path} is {kind}, not {wanted}; give it to ", field, ", and a whole model to ", Field::Model)
}

/// Says what the file is and where it belongs, if that can be told. It knows all kinds but adapters.
pub fn explain(file: &TensorFile, wanted: &str) -> Option<Message> {
    let has = |part: &str| file.keys().any(|key| key.contains(part));
    let path = file.path().display();
    let beside_model = |kind: &str, field: Field| belongs_beside_model(file, kind, wanted, field);
    let lacks_parts = |kind: &str| {
        message!(
            "{path} is {kind} alone, not {wanted}; a model is the folder of a whole pipeline, or a single file that has the U-Net, the text encoder and the autoencoder"
        )
    };
    Some(if let Some((_, kind)) = OTHER_FAMILIES.iter().find(|(part, _)| has(part)) {
        message!(
            "{path} is {kind}, which fewstep does not run; it runs Stable Diffusion 1 and 2 and SDXL, such as stabilityai/sd-turbo"
        )
    } else if has("input_hint_block.") || has("controlnet_cond_embedding.") {
        beside_model("a ControlNet", Field::ControlNet)
    } else if has("model.diffusion_model.") && wanted != MODEL {
        message!("{path} is a whole checkpoint, not {wanted}; give it to ", Field::Model)
    } else if has("down_blocks.0.resnets.0.time_emb_proj.weight") || has("input_blocks.0.0.weight") {
        lacks_parts("a U-Net")
    } else if has("decoder.conv_in.") || has("decoder.layers.0.weight") || has("3.conv.0.weight") && has("1.weight") {
        beside_model("an autoencoder", Field::Vae)
    } else if has("token_embedding.") || has("embed_tokens.") || has("encoder.block.") {
        lacks_parts("a text encoder or a language model")
    } else if embedding::is_embedding(file) {
        beside_model("a textual inversion", Field::Embeddings)
    } else {
        return None;
    })
}
