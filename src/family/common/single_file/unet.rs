//! A U-Net or a ControlNet in a single file.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::network::{Layers, Network, find_prefix};
use crate::checkpoint::TensorFile;
use crate::checkpoint::ldm_names::UNetNames;
use crate::tensor::TensorMap;

pub const UNET_PREFIX: &str = "model.diffusion_model.";
/// Stable Diffusion 1, whose context has this width, has eight heads at each level. Its successors' heads have a size.
const FIRST_CONTEXT_WIDTH: usize = 768;
const FIRST_HEADS: usize = 8;
const HEAD_SIZE: usize = 64;
/// What SDXL embeds each size in, and the width of its context.
const SIZE_WIDTH: usize = 256;
const XL_CONTEXT_WIDTH: usize = 2048;

/// `sample_size` is left to the caller, since no tensor shows it.
pub fn unet(file: &TensorFile) -> Result<Network> {
    let tensors = renamed(file, UNET_PREFIX)?;
    let layers = Layers(&tensors);
    let mut config = down_path(layers)?;
    let levels = layers.count(|level| format!("down_blocks.{level}.resnets.0.conv1"));
    let blocks: Vec<Block> = (0..levels).map(|number| Block::read(layers, &format!("up_blocks.{number}"))).collect();
    config["_class_name"] = "UNet2DConditionModel".into();
    config["out_channels"] = layers.outputs("conv_out")?.into();
    config["up_block_types"] = blocks.iter().map(|block| block.class("Up")).collect();
    config["reverse_transformer_layers_per_block"] = blocks.iter().map(Block::depths).collect();
    Ok(Network::new(file, config, tensors))
}

/// `None` if the file holds none.
pub fn control_net(file: &TensorFile) -> Result<Option<Network>> {
    const PICTURE: &str = "controlnet_cond_embedding";
    let prefix =
        ["input_hint_block.", PICTURE].iter().find_map(|start| find_prefix(file, &["control_model.", ""], start));
    let Some(prefix) = prefix else { return Ok(None) };
    check_is_ordinary(file)?;
    let tensors = renamed(file, prefix)?;
    let layers = Layers(&tensors);
    let mut config = down_path(layers)?;
    let halvings = layers.count(|number| format!("{PICTURE}.blocks.{number}")) / 2;
    let mut widths = vec![layers.outputs(&format!("{PICTURE}.conv_in"))?];
    for number in 0..halvings {
        widths.push(layers.outputs(&format!("{PICTURE}.blocks.{}", 2 * number + 1))?);
    }
    config["_class_name"] = "ControlNetModel".into();
    config["conditioning_channels"] = layers.inputs(&format!("{PICTURE}.conv_in"))?.into();
    config["conditioning_embedding_out_channels"] = widths.into();
    Ok(Some(Network::new(file, config, tensors)))
}

/// These kinds have an ordinary ControlNet's tensors, and would give wrong images if they were run as one.
fn check_is_ordinary(file: &TensorFile) -> Result<()> {
    ensure!(
        file.shape("difference").is_none(),
        "it holds a ControlNet's difference from a U-Net, and not its weights; use the whole ControlNet"
    );
    ensure!(
        !file.keys().any(|key| key.contains("control_add_embedding.")),
        "it is a union ControlNet, which fewstep does not run; use one for a single kind of picture"
    );
    // Only the name shows that its outputs are to be pooled.
    let name = file.path().file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    ensure!(!name.contains("shuffle"), "by its name it is the shuffle ControlNet, which fewstep does not run");
    Ok(())
}

fn renamed(file: &TensorFile, prefix: &str) -> Result<TensorMap> {
    let names = UNetNames::new(file.keys().filter_map(|key| key.strip_prefix(prefix)));
    file.tensors(|key| Some(names.translate(key.strip_prefix(prefix)?)))
}

/// The fields that a U-Net and a ControlNet share.
fn down_path(layers: Layers) -> Result<Value> {
    let first_conv = |level: usize| format!("down_blocks.{level}.resnets.0.conv1");
    let levels = layers.count(first_conv);
    layers.outputs(&first_conv(0))?;
    let widths: Vec<usize> = (0..levels).map(|level| layers.outputs(&first_conv(level))).collect::<Result<_>>()?;
    let blocks: Vec<Block> = (0..levels).map(|level| Block::read(layers, &format!("down_blocks.{level}"))).collect();
    let middle = Block::read(layers, "mid_block");

    // The smallest ControlNets for SDXL have no attention at all.
    let context_width = match layers.0.iter().find(|(name, _)| name.ends_with("attn2.to_k.weight")) {
        Some((_, keys)) => keys.shape().last().copied().unwrap_or(0),
        None => XL_CONTEXT_WIDTH,
    };
    let heads = |width: &usize| if context_width == FIRST_CONTEXT_WIDTH { FIRST_HEADS } else { width / HEAD_SIZE };
    let only_cross_attention = |level: usize| {
        let keys = format!("down_blocks.{level}.attentions.0.transformer_blocks.0.attn1.to_k");
        layers.inputs(&keys).is_ok_and(|inputs| inputs != widths[level])
    };
    let mut depths: Vec<Value> = blocks.iter().map(Block::depths).collect();
    // The middle block has the last level's depth, which a level without attention does not show.
    if !blocks[levels - 1].has_attention() && middle.has_attention() {
        depths[levels - 1] = middle.depths[0].into();
    }
    let has_linear_projections =
        layers.0.iter().any(|(name, tensor)| name.ends_with("proj_in.weight") && tensor.shape().len() == 2);
    let mut config = json!({
        "in_channels": layers.inputs("conv_in")?,
        "block_out_channels": widths,
        "down_block_types": blocks.iter().map(|block| block.class("Down")).collect::<Value>(),
        "layers_per_block": one_or_each(blocks.iter().map(|block| block.depths.len())),
        "transformer_layers_per_block": depths,
        "mid_block_type": match (middle.has_attention(), middle.depths.is_empty()) {
            (true, _) => Some("UNetMidBlock2DCrossAttn"),
            (false, false) => Some("UNetMidBlock2D"),
            (false, true) => None,
        },
        "cross_attention_dim": context_width,
        "attention_head_dim": one_or_each(widths.iter().map(heads)),
        "only_cross_attention": one_or_each((0..levels).map(only_cross_attention)),
        "use_linear_projection": has_linear_projections,
    });
    if let Ok(width) = layers.inputs("time_embedding.cond_proj") {
        config["time_cond_proj_dim"] = width.into();
    }
    if let Ok(width) = layers.inputs("add_embedding.linear_1") {
        config["addition_embed_type"] = "text_time".into();
        config["addition_time_embed_dim"] = SIZE_WIDTH.into();
        config["projection_class_embeddings_input_dim"] = width.into();
    }
    Ok(config)
}

/// One value if all are the same, as published configs have it.
fn one_or_each<T: Into<Value>>(values: impl Iterator<Item = T>) -> Value {
    let values: Vec<Value> = values.map(Into::into).collect();
    match values.first() {
        Some(first) if values.iter().all(|value| value == first) => first.clone(),
        _ => values.into(),
    }
}

struct Block {
    /// For each resnet, the number of transformer blocks after it.
    depths: Vec<usize>,
}

impl Block {
    fn read(layers: Layers, name: &str) -> Self {
        let resnets = layers.count(|number| format!("{name}.resnets.{number}.conv1"));
        let depth =
            |layer| layers.count(|number| format!("{name}.attentions.{layer}.transformer_blocks.{number}.norm1"));
        Self { depths: (0..resnets).map(depth).collect() }
    }

    fn has_attention(&self) -> bool {
        self.depths.iter().any(|&depth| depth > 0)
    }

    fn class(&self, way: &str) -> String {
        if self.has_attention() { format!("CrossAttn{way}Block2D") } else { format!("{way}Block2D") }
    }

    fn depths(&self) -> Value {
        if self.has_attention() { one_or_each(self.depths.iter().copied()) } else { 1.into() }
    }
}
