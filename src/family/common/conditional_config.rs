//! What the configuration of a `UNet2DConditionModel` has beyond that of a `UNet2DModel`.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::config::{check_widths, fill_defaults, require_usual};
use crate::files;

const MOST_TRANSFORMER_BLOCKS: usize = 64;
/// The original size, the corner of the crop and the target size, each as a height and a width.
pub const SIZE_IDS: usize = 6;

/// A setting that is given once, or for each level. It serves for the layers of a level too.
#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "expected one value, or a list with one for each level")]
pub enum PerLevel<T> {
    Each(Vec<T>),
    All(T),
}

impl<T> PerLevel<T> {
    /// [`Self::check`] has passed for more levels than this.
    pub fn at(&self, level: usize) -> &T {
        match self {
            Self::Each(values) => &values[level],
            Self::All(value) => value,
        }
    }

    pub fn check(&self, field: &str, levels: usize) -> Result<()> {
        if let Self::Each(values) = self {
            ensure!(values.len() == levels, "{field} has {} entries in a list that needs {levels}", values.len());
        }
        Ok(())
    }
}

/// The number of transformer blocks, by level and then by layer.
type Depths = PerLevel<PerLevel<usize>>;

#[derive(Deserialize)]
pub struct ConditionalConfig {
    pub cross_attention_dim: usize,
    /// In this class, the field that is named for a head's size holds the number of heads.
    #[serde(rename = "attention_head_dim")]
    pub heads: PerLevel<usize>,
    /// Whether a transformer's first attention reads the context too, and not the pixels.
    pub only_cross_attention: PerLevel<bool>,
    transformer_layers_per_block: Depths,
    /// For the up path, in its own order.
    reverse_transformer_layers_per_block: Option<Depths>,
    /// The width of the embedded guidance scale.
    pub time_cond_proj_dim: Option<usize>,
    addition_embed_type: Option<Addition>,
    addition_time_embed_dim: Option<usize>,
    projection_class_embeddings_input_dim: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Addition {
    TextTime,
}

/// What SDXL adds to the embedding of the timestep.
#[derive(Clone, Copy, PartialEq)]
pub struct AddedEmbedding {
    /// The channels of the whole prompt's encoding.
    pub pooled_width: usize,
    /// The channels that each of the [`SIZE_IDS`] is embedded in.
    pub size_width: usize,
}

impl ConditionalConfig {
    /// Leaves the fields as a `UNet2DModel` would have them, with this class's defaults.
    pub fn take(fields: &mut Map<String, Value>) -> Result<Self> {
        let usual = json!({
            "encoder_hid_dim": null, "encoder_hid_dim_type": null, "time_embedding_act_fn": null, "timestep_post_act": null,
            "cross_attention_norm": null, "num_attention_heads": null, "dual_cross_attention": false,
            "resnet_skip_time_act": false, "resnet_out_scale_factor": 1, "time_embedding_type": "positional",
            "conv_in_kernel": 3, "conv_out_kernel": 3, "attention_type": "default",
        });
        require_usual(fields, &usual)?;
        fields.retain(|name, value| name != "attention_head_dim" || !value.is_null());
        let down = "CrossAttnDownBlock2D";
        let up = "CrossAttnUpBlock2D";
        let defaults = json!({
            "in_channels": 4, "out_channels": 4, "block_out_channels": [320, 640, 1280, 1280], "mid_block_type": "UNetMidBlock2DCrossAttn",
            "down_block_types": [down, down, down, "DownBlock2D"], "up_block_types": ["UpBlock2D", up, up, up], "cross_attention_dim": 1280,
            "attention_head_dim": 8, "only_cross_attention": false, "transformer_layers_per_block": 1,
        });
        fill_defaults(fields, &defaults);
        let config = files::parse(fields.clone())?;
        fields.remove("attention_head_dim");
        Ok(config)
    }

    pub fn check(&self, levels: usize, layers_per_block: &PerLevel<usize>) -> Result<()> {
        const DEPTHS: &str = "transformer_layers_per_block";
        self.heads.check("attention_head_dim", levels)?;
        self.only_cross_attention.check("only_cross_attention", levels)?;
        self.transformer_layers_per_block.check(DEPTHS, levels)?;
        if let Some(reverse) = &self.reverse_transformer_layers_per_block {
            reverse.check(&format!("reverse_{DEPTHS}"), levels)?;
        }
        let check_depths = |depths: &PerLevel<usize>, layers: usize| -> Result<()> {
            depths.check(DEPTHS, layers)?;
            let is_in_range = (0..layers).all(|layer| *depths.at(layer) <= MOST_TRANSFORMER_BLOCKS);
            ensure!(is_in_range, "{DEPTHS} is above {MOST_TRANSFORMER_BLOCKS}");
            Ok(())
        };
        for level in 0..levels {
            let layers = *layers_per_block.at(level);
            ensure!(layers > 0, "layers_per_block is 0");
            check_depths(self.down_depths(level), layers)?;
            check_depths(self.up_depths(level, levels), layers + 1)?;
        }
        if let Some(width) = self.time_cond_proj_dim {
            check_widths("time_cond_proj_dim", &[width])?;
        }
        ensure!(
            self.addition_embed_type.is_none() || self.added_embedding().is_some(),
            "addition_embed_type is text_time, but projection_class_embeddings_input_dim is not {SIZE_IDS} times addition_time_embed_dim and a prompt's width"
        );
        Ok(())
    }

    /// For each layer of the down path at this level. The middle block has as many as the last level's first layer.
    pub fn down_depths(&self, level: usize) -> &PerLevel<usize> {
        self.transformer_layers_per_block.at(level)
    }

    pub fn up_depths(&self, level: usize, levels: usize) -> &PerLevel<usize> {
        match &self.reverse_transformer_layers_per_block {
            Some(reverse) => reverse.at(levels - 1 - level),
            None => self.down_depths(level),
        }
    }

    pub fn added_embedding(&self) -> Option<AddedEmbedding> {
        self.addition_embed_type.as_ref()?;
        let size_width = self.addition_time_embed_dim?;
        let pooled_width =
            self.projection_class_embeddings_input_dim?.checked_sub(size_width.checked_mul(SIZE_IDS)?)?;
        check_widths("", &[size_width, pooled_width]).ok()?;
        Some(AddedEmbedding { pooled_width, size_width })
    }
}
