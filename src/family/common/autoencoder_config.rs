//! The configuration of diffusers' `AutoencoderKL`, `VQModel` and `AutoencoderTiny`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::config::{check_widths, class_name, fill_defaults, require_usual, set_fields};
use crate::files;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Kind {
    #[default]
    Kl,
    Vq,
    Tiny,
}

#[derive(Deserialize)]
pub struct AutoencoderConfig {
    #[serde(skip)]
    pub kind: Kind,
    pub in_channels: usize,
    pub latent_channels: usize,
    pub block_out_channels: Vec<usize>,
    pub layers_per_block: usize,
    pub norm_num_groups: usize,
    pub scaling_factor: f32,
    pub mid_block_add_attention: bool,
    pub use_quant_conv: bool,
    pub use_post_quant_conv: bool,
    pub num_vq_embeddings: usize,
    vq_embed_dim: Option<usize>,
    pub encoder_block_out_channels: Vec<usize>,
    decoder_block_out_channels: Vec<usize>,
    pub num_encoder_blocks: Vec<usize>,
    pub num_decoder_blocks: Vec<usize>,
}

impl AutoencoderConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let fields = set_fields(path, &[])?;
        Self::from_fields(fields).with_context(|| format!("cannot export the autoencoder in {}", path.display()))
    }

    pub fn from_fields(mut fields: Map<String, Value>) -> Result<Self> {
        let kind = match class_name(&fields).unwrap_or("AutoencoderKL") {
            "AutoencoderKL" => Kind::Kl,
            "VQModel" => Kind::Vq,
            "AutoencoderTiny" => Kind::Tiny,
            class => {
                bail!("its _class_name is {class}, and only AutoencoderKL, VQModel and AutoencoderTiny are supported")
            }
        };
        let usual = json!({
            "act_fn": if kind == Kind::Tiny { "relu" } else { "silu" }, "down_block_types": "DownEncoderBlock2D",
            "up_block_types": "UpDecoderBlock2D", "norm_type": "group", "shift_factor": 0, "latents_mean": null,
            "latents_std": null, "upsample_fn": "nearest", "upsampling_scaling_factor": 2,
            "out_channels": fields.get("in_channels").unwrap_or(&json!(3)),
        });
        require_usual(&fields, &usual)?;
        // diffusers' VQModel would default to Stable Diffusion's scale, which no VQ checkpoint was trained with.
        let defaults = json!({
            "in_channels": 3, "latent_channels": if kind == Kind::Vq { 3 } else { 4 }, "block_out_channels": [64],
            "scaling_factor": if kind == Kind::Kl { 0.18215 } else { 1.0 }, "layers_per_block": 1,
            "norm_num_groups": 32, "mid_block_add_attention": true, "use_quant_conv": true, "use_post_quant_conv": true,
            "num_vq_embeddings": 256, "num_encoder_blocks": [1, 3, 3, 3], "num_decoder_blocks": [3, 3, 3, 1],
            "encoder_block_out_channels": [64, 64, 64, 64], "decoder_block_out_channels": [64, 64, 64, 64],
        });
        fill_defaults(&mut fields, &defaults);
        let mut config = Self { kind, ..files::parse(fields)? };
        if kind == Kind::Tiny {
            config.block_out_channels = config.decoder_block_out_channels.clone();
            let lists = [&config.encoder_block_out_channels, &config.num_encoder_blocks, &config.num_decoder_blocks];
            ensure!(
                lists.iter().all(|list| list.len() == config.block_out_channels.len()),
                "its lists of widths and of blocks must be equally long"
            );
        }
        check_widths("block_out_channels", &config.block_out_channels)?;
        Ok(config)
    }

    /// Pixels along the side of one latent pixel.
    pub fn factor(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }

    /// The channels of what the denoiser works on.
    pub fn channels(&self) -> usize {
        self.vq_embed_dim.filter(|_| self.kind == Kind::Vq).unwrap_or(self.latent_channels)
    }
}
