//! An autoencoder in a single file, alone or as a part of a model.

use anyhow::Result;
use serde_json::json;

use super::network::{Layers, Network, find_prefix};
use crate::checkpoint::{KeyNames, TensorFile, ldm_names};

const PREFIXES: [&str; 3] = ["first_stage_model.", "vae.", ""];

/// `None` if the file holds none. No tensor shows the `scale` of a KL autoencoder's latents.
pub fn autoencoder(file: &TensorFile, scale: f32) -> Result<Option<Network>> {
    match find_prefix(file, &PREFIXES, "decoder.conv_in.") {
        Some(prefix) => kl(file, prefix, scale).map(Some),
        None => tiny(file),
    }
}

fn kl(file: &TensorFile, prefix: &str, scale: f32) -> Result<Network> {
    const PARTS: [&str; 4] = ["encoder.", "decoder.", "quant_conv.", "post_quant_conv."];
    let has_level = |level: &usize| file.shape(&format!("{prefix}decoder.up.{level}.block.0.conv1.weight")).is_some();
    let original_levels = (0..).take_while(has_level).count();
    // A trainer's file also holds its loss, and an average of the weights.
    let tensors = file.tensors(|key| {
        let key = key.strip_prefix(prefix).filter(|key| PARTS.iter().any(|part| key.starts_with(part)))?;
        Some(KeyNames::Diffusers.translate(&ldm_names::autoencoder_key(key, original_levels)))
    })?;
    let layers = Layers(&tensors);
    let first_conv = |number: usize| format!("decoder.up_blocks.{number}.resnets.0.conv1");
    let widths = (0..layers.count(first_conv)).rev().map(|number| layers.outputs(&first_conv(number)));
    let config = json!({
        "_class_name": "AutoencoderKL",
        "in_channels": layers.outputs("decoder.conv_out")?,
        "latent_channels": layers.inputs("decoder.conv_in")?,
        "block_out_channels": widths.collect::<Result<Vec<_>>>()?,
        "layers_per_block": layers.count(|number| format!("decoder.up_blocks.0.resnets.{number}.conv1")).saturating_sub(1),
        "mid_block_add_attention": layers.has("decoder.mid_block.attentions.0.to_q"),
        "use_quant_conv": layers.has("quant_conv"),
        "use_post_quant_conv": layers.has("post_quant_conv"),
        "scaling_factor": scale,
    });
    Ok(Network::new(file, config, tensors))
}

/// TAESD, which has one published shape.
fn tiny(file: &TensorFile) -> Result<Option<Network>> {
    let prefix = ["decoder.layers.0.weight", "decoder.1.weight", "taesd_decoder.1.weight"]
        .iter()
        .find_map(|start| find_prefix(file, &PREFIXES, start));
    // Its author's file of the decoder alone is a bare list of layers. That of the encoder starts with a convolution.
    let is_bare = file.shape("1.weight").is_some() && file.shape("3.conv.0.weight").is_some();
    let tensors = match prefix {
        Some(prefix) => file.tensors(|key| tiny_key(key.strip_prefix(prefix)?))?,
        None if is_bare => file.tensors(|key| tiny_key(&format!("decoder.{key}")))?,
        None => return Ok(None),
    };
    let config =
        json!({"_class_name": "AutoencoderTiny", "latent_channels": Layers(&tensors).inputs("decoder.layers.0")?});
    Ok(Some(Network::new(file, config, tensors)))
}

/// The original decoder counts its clamp as a layer, and diffusers' does not.
fn tiny_key(key: &str) -> Option<String> {
    let (half, rest) = key.strip_prefix("taesd_").unwrap_or(key).split_once('.')?;
    let (number, tensor) = rest.split_once('.')?;
    match (half, number.parse::<usize>()) {
        ("encoder" | "decoder", Err(_)) => Some(format!("{half}.{rest}")),
        ("encoder", Ok(number)) => Some(format!("encoder.layers.{number}.{tensor}")),
        ("decoder", Ok(number)) => Some(format!("decoder.layers.{}.{tensor}", number.checked_sub(1)?)),
        _ => None,
    }
}
