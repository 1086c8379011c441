//! What a key of an adapter's file stands for, in the spellings of PEFT, diffusers, kohya and LyCORIS.

use crate::bundle::names::{DENOISER, SECOND_TEXT_ENCODER, TEXT_ENCODER};

/// What PEFT puts before every layer's name.
pub const PEFT_PREFIX: &str = "base_model.model.";
/// LyCORIS puts this before the layers of any network that it is given.
const LYCORIS_PREFIX: &str = "lycoris_";

/// What comes before a layer's name, and the component that it stands for. diffusers' own is each component's first.
const PREFIXES: [(&str, &str); 11] = [
    ("unet.", DENOISER),
    ("lora_unet_", DENOISER),
    ("diffusion_model.", DENOISER),
    ("model.diffusion_model.", DENOISER),
    ("text_encoder.", TEXT_ENCODER),
    ("lora_te_", TEXT_ENCODER),
    ("lora_te1_", TEXT_ENCODER),
    ("text_encoders.clip_l.transformer.", TEXT_ENCODER),
    ("text_encoder_2.", SECOND_TEXT_ENCODER),
    ("lora_te2_", SECOND_TEXT_ENCODER),
    ("text_encoders.clip_g.transformer.", SECOND_TEXT_ENCODER),
];

/// A tensor's role in the change to its layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Alpha,
    /// A factor of a LoRA's product.
    Lora(Factor),
    /// A factor of the first or the second of the two matrices that a LoHa or a LoKr combines.
    Loha(Side, Factor),
    Lokr(Side, Factor),
    /// What is added to the weights, or to the bias.
    Diff,
    BiasDiff,
    /// DoRA's magnitudes, for the outputs or for the inputs, as their shape tells.
    DoraScale,
    /// PEFT's, which are for the outputs whatever their shape is.
    OutputMagnitudes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    First,
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Factor {
    Up,
    /// The middle of a Tucker decomposition, which holds a convolution's kernel.
    Core,
    Down,
    /// The matrix itself, where it is not factored.
    Whole,
}

fn part_named(name: &str) -> Option<Part> {
    use {Factor::*, Side::*};
    Some(match name {
        "alpha" => Part::Alpha,
        "lora_A" | "lora_down" | "down" => Part::Lora(Down),
        "lora_B" | "lora_up" | "up" => Part::Lora(Up),
        "lora_mid" => Part::Lora(Core),
        "hada_w1_a" => Part::Loha(First, Up),
        "hada_t1" => Part::Loha(First, Core),
        "hada_w1_b" => Part::Loha(First, Down),
        "hada_w2_a" => Part::Loha(Second, Up),
        "hada_t2" => Part::Loha(Second, Core),
        "hada_w2_b" => Part::Loha(Second, Down),
        "lokr_w1" => Part::Lokr(First, Whole),
        "lokr_w1_a" => Part::Lokr(First, Up),
        "lokr_w1_b" => Part::Lokr(First, Down),
        "lokr_w2" => Part::Lokr(Second, Whole),
        "lokr_w2_a" => Part::Lokr(Second, Up),
        "lokr_t2" => Part::Lokr(Second, Core),
        "lokr_w2_b" => Part::Lokr(Second, Down),
        "diff" | "w_norm" => Part::Diff,
        "diff_b" | "b_norm" => Part::BiasDiff,
        "dora_scale" => Part::DoraScale,
        "lora_magnitude_vector" => Part::OutputMagnitudes,
        _ => return None,
    })
}

/// A layer, in a form that is the same however an adapter spells it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerKey {
    pub component: &'static str,
    /// Its [`flat_name`].
    pub layer: String,
}

/// kohya's names have underscores for dots, which cannot be undone. CLIP's come with or without a prefix.
pub fn flat_name(layer: &str) -> String {
    layer.replace('.', "_").trim_start_matches("text_model_").into()
}

/// One key of an adapter's file.
pub struct Key {
    pub layer: LayerKey,
    /// The layer's name as the file has it, which PEFT's patterns are matched against.
    pub name: String,
    pub part: Part,
}

impl Key {
    /// `None` if it is no part of an adapter that we know.
    pub fn parse(key: &str) -> Option<Self> {
        let (component, path) = split_prefix(key);
        let modules: Vec<&str> = path.split('.').collect();
        // A part's name may be followed by the name that PEFT knows the adapter by, and by `weight`.
        let (place, part) = (1..modules.len()).rev().find_map(|place| Some((place, part_named(modules[place])?)))?;
        if !matches!(modules[place + 1..], [] | [_] | [_, "weight"]) || modules.ends_with(&["bias"]) {
            return None;
        }
        let name = layer_name(component, &modules[..place]);
        Some(Self { layer: LayerKey { component, layer: flat_name(&name) }, name, part })
    }
}

/// What diffusers puts before the names of a component's layers and settings.
pub fn diffusers_prefix(component: &str) -> &'static str {
    PREFIXES.iter().find(|&&(_, other)| other == component).map_or("", |&(prefix, _)| prefix)
}

/// A key's component, and the rest of it.
fn split_prefix(key: &str) -> (&'static str, &str) {
    let key = key.trim_start_matches(PEFT_PREFIX).trim_start_matches(LYCORIS_PREFIX);
    if let Some((component, rest)) =
        PREFIXES.iter().find_map(|&(prefix, component)| Some((component, key.strip_prefix(prefix)?)))
    {
        return (component, rest.trim_start_matches(PEFT_PREFIX));
    }
    let is_text = flat_name(key).starts_with("encoder_layers_");
    (if is_text { TEXT_ENCODER } else { DENOISER }, key)
}

/// A layer's name without the modules that diffusers wrapped its factors in before it used PEFT.
fn layer_name(component: &str, modules: &[&str]) -> String {
    let is_wrapper = |module: &&str| ["processor", "lora", "lora_layer", "lora_linear_layer"].contains(module);
    let mut modules: Vec<&str> = modules.iter().copied().filter(|module| !is_wrapper(module)).collect();
    if let Some(last) = modules.last_mut() {
        let is_text = component != DENOISER;
        *last = match last.trim_end_matches("_lora") {
            "to_q" if is_text => "q_proj",
            "to_k" if is_text => "k_proj",
            "to_v" if is_text => "v_proj",
            "to_out" if is_text => "out_proj",
            "to_out" => "to_out.0",
            other => other,
        };
    }
    modules.join(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_all_mean(keys: &[&str], component: &str, layer: &str) {
        for text in keys {
            let key = Key::parse(text).unwrap();
            assert_eq!((key.layer.component, &*key.layer.layer), (component, layer), "{text}");
            assert_eq!(key.part, Part::Lora(Factor::Down), "{text}");
        }
    }

    #[test]
    fn every_spelling_of_a_layer_has_one_key() {
        let of_denoiser = [
            "base_model.model.up_blocks.1.attn1.to_out.0.lora_A.weight",
            "unet.base_model.model.up_blocks.1.attn1.to_out.0.lora_A.default_0.weight",
            "up_blocks.1.attn1.processor.to_out_lora.down.weight",
            "unet.up_blocks.1.attn1.to_out.0.lora.down.weight",
            "lora_unet_up_blocks_1_attn1_to_out_0.lora_down.weight",
            "lycoris_up_blocks_1_attn1_to_out_0.lora_down.weight",
        ];
        assert_all_mean(&of_denoiser, DENOISER, "up_blocks_1_attn1_to_out_0");
        let of_text = [
            "base_model.model.encoder.layers.0.self_attn.q_proj.lora_A.weight",
            "text_encoder.text_model.encoder.layers.0.self_attn.to_q_lora.down.weight",
            "text_encoder.text_model.encoder.layers.0.self_attn.q_proj.lora_linear_layer.down.weight",
            "lora_te1_text_model_encoder_layers_0_self_attn_q_proj.lora_down.weight",
            "lycoris_text_model_encoder_layers_0_self_attn_q_proj.lora_down.weight",
        ];
        assert_all_mean(&of_text, TEXT_ENCODER, "encoder_layers_0_self_attn_q_proj");
        let of_second = ["lora_te2_text_projection.lora_down.weight", "text_encoder_2.text_projection.lora_A.weight"];
        assert_all_mean(&of_second, SECOND_TEXT_ENCODER, "text_projection");
    }

    #[test]
    fn a_checkpoint_s_keys_are_no_adapter_s() {
        for key in
            ["encoder.down.0.block.0.conv1.weight", "conv_in.weight", "a.lora_B.bias", "alpha", "", "a.oft_blocks"]
        {
            assert!(Key::parse(key).is_none(), "{key}");
        }
    }
}
