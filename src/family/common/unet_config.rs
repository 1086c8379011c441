//! The configuration of diffusers' U-Nets. What cannot be honoured is refused by name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::config::{check_widths, class_name, fill_defaults, require_usual, set_fields};
use crate::files;

/// The fields of `UNet2DModel`, with its defaults.
#[derive(Deserialize)]
#[serde(default)]
pub struct UNetConfig {
    sample_size: Option<SampleSize>,
    pub in_channels: usize,
    out_channels: usize,
    pub center_input_sample: bool,
    pub time_embedding_type: TimeEmbedding,
    pub time_embedding_dim: Option<usize>,
    pub freq_shift: f64,
    pub flip_sin_to_cos: bool,
    pub down_block_types: Vec<BlockName<false>>,
    pub mid_block_type: Option<MidBlock>,
    pub up_block_types: Vec<BlockName<true>>,
    pub block_out_channels: Vec<usize>,
    pub layers_per_block: usize,
    pub mid_block_scale_factor: f32,
    pub downsample_padding: i64,
    pub downsample_type: Resampler,
    pub upsample_type: Resampler,
    act_fn: Nonlinearity,
    /// The size of a head; `None` is one head.
    pub attention_head_dim: Option<usize>,
    pub norm_num_groups: usize,
    pub attn_norm_num_groups: Option<usize>,
    pub norm_eps: f32,
    pub resnet_time_scale_shift: TimeShift,
    pub add_attention: bool,
    pub num_train_timesteps: Option<usize>,
    #[serde(skip)]
    pub cross_attention: Option<CrossAttention>,
}

/// What a `UNet2DConditionModel` adds.
pub struct CrossAttention {
    pub width: usize,
    /// For each level.
    pub heads: Vec<usize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number or [height, width]")]
enum SampleSize {
    Square(usize),
    Oblong([usize; 2]),
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeEmbedding {
    Positional,
    Fourier,
    Learned,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    Plain,
    Attention,
    CrossAttention,
    Resnet,
}

/// A block by its name in diffusers.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct BlockName<const IS_UP: bool>(pub Block);

impl<const IS_UP: bool> TryFrom<String> for BlockName<IS_UP> {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let way = if IS_UP { "Up" } else { "Down" };
        let names = [
            format!("{way}Block2D"),
            format!("Attn{way}Block2D"),
            format!("CrossAttn{way}Block2D"),
            format!("Resnet{way}sampleBlock2D"),
        ];
        let mut kinds = names.iter().zip([Block::Plain, Block::Attention, Block::CrossAttention, Block::Resnet]);
        let kind = kinds.find(|(known, _)| *known == name.trim_start_matches("UNetRes"));
        kind.map(|(_, kind)| Self(kind)).ok_or_else(|| format!("`{name}` is not one of {}", names.join(", ")))
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum MidBlock {
    UNetMidBlock2D,
    UNetMidBlock2DCrossAttn,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resampler {
    Conv,
    Resnet,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Nonlinearity {
    #[serde(alias = "swish")]
    Silu,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeShift {
    Default,
    ScaleShift,
}

impl Default for UNetConfig {
    fn default() -> Self {
        Self {
            sample_size: None,
            in_channels: 3,
            out_channels: 3,
            center_input_sample: false,
            time_embedding_type: TimeEmbedding::Positional,
            time_embedding_dim: None,
            freq_shift: 0.0,
            flip_sin_to_cos: true,
            down_block_types: [Block::Plain, Block::Attention, Block::Attention, Block::Attention]
                .map(BlockName)
                .into(),
            mid_block_type: Some(MidBlock::UNetMidBlock2D),
            up_block_types: [Block::Attention, Block::Attention, Block::Attention, Block::Plain].map(BlockName).into(),
            block_out_channels: vec![224, 448, 672, 896],
            layers_per_block: 2,
            mid_block_scale_factor: 1.0,
            downsample_padding: 1,
            downsample_type: Resampler::Conv,
            upsample_type: Resampler::Conv,
            act_fn: Nonlinearity::Silu,
            attention_head_dim: Some(8),
            norm_num_groups: 32,
            attn_norm_num_groups: None,
            norm_eps: 1e-5,
            resnet_time_scale_shift: TimeShift::Default,
            add_attention: true,
            num_train_timesteps: None,
            cross_attention: None,
        }
    }
}

const OTHER_NETWORKS: &str = "tools/export.py exports any PyTorch network that maps (sample, timestep) to a prediction";
const MOST_LAYERS: usize = 64;

impl UNetConfig {
    pub fn read(path: &Path) -> Result<Self> {
        // For these two, null is a value of its own.
        let fields = set_fields(path, &["attention_head_dim", "mid_block_type"])?;
        Self::from_fields(fields).with_context(|| format!("cannot export the network in {}", path.display()))
    }

    fn from_fields(mut fields: Map<String, Value>) -> Result<Self> {
        let cross_attention = match class_name(&fields).unwrap_or("UNet2DModel") {
            "UNet2DModel" => None,
            "UNet2DConditionModel" => Some(CrossAttention::take(&mut fields)?),
            class => bail!(
                "its _class_name is {class}, and only UNet2DModel and UNet2DConditionModel are supported; {OTHER_NETWORKS}"
            ),
        };
        if let Some(field) =
            ["class_embed_type", "num_class_embeds"].into_iter().find(|&field| fields.contains_key(field))
        {
            bail!("it sets {field}, and class-conditional models are not supported; {OTHER_NETWORKS}");
        }
        let config: Self = files::parse(fields).map_err(|error| anyhow::anyhow!("{error}; {OTHER_NETWORKS}"))?;
        let config = Self { cross_attention, ..config };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let levels = self.block_out_channels.len();
        let down = self.down_block_types.len();
        let up = self.up_block_types.len();
        check_widths("block_out_channels", &self.block_out_channels)?;
        ensure!(self.layers_per_block <= MOST_LAYERS, "layers_per_block is above {MOST_LAYERS}");
        ensure!(
            levels == down && levels == up,
            "block_out_channels, down_block_types and up_block_types have {levels}, {down} and {up} entries, but must have equally many"
        );
        ensure!(
            self.out_channels == self.in_channels,
            "out_channels is {} but in_channels is {}; models that learn their variance or take a conditioning image are not supported",
            self.out_channels,
            self.in_channels
        );
        ensure!(
            (0..=1).contains(&self.downsample_padding),
            "downsample_padding is {}, but must be 0 or 1",
            self.downsample_padding
        );
        ensure!(self.mid_block_scale_factor != 0.0, "mid_block_scale_factor is 0");
        ensure!(self.norm_eps >= 0.0, "norm_eps is negative");
        ensure!(self.sample_size.is_some(), "sample_size is not set; set it to the size of the training images");
        Ok(())
    }

    pub fn sample_shape(&self) -> [usize; 3] {
        match self.sample_size {
            Some(SampleSize::Square(side)) => [self.in_channels, side, side],
            Some(SampleSize::Oblong([height, width])) => [self.in_channels, height, width],
            None => [self.in_channels, 0, 0],
        }
    }

    /// Each level but the last halves the image.
    pub fn size_multiple(&self) -> usize {
        1 << (self.block_out_channels.len() - 1)
    }
}

impl CrossAttention {
    /// Leaves the fields as a `UNet2DModel` would have them, with this class's defaults.
    fn take(fields: &mut Map<String, Value>) -> Result<Self> {
        let usual = json!({
            "addition_embed_type": null, "encoder_hid_dim": null, "encoder_hid_dim_type": null, "time_cond_proj_dim": null,
            "time_embedding_act_fn": null, "timestep_post_act": null, "cross_attention_norm": null, "num_attention_heads": null,
            "transformer_layers_per_block": 1, "reverse_transformer_layers_per_block": null, "only_cross_attention": false,
            "dual_cross_attention": false, "resnet_skip_time_act": false, "resnet_out_scale_factor": 1,
            "time_embedding_type": "positional", "conv_in_kernel": 3, "conv_out_kernel": 3, "attention_type": "default",
        });
        require_usual(fields, &usual).context("it is not a U-Net of Stable Diffusion 1 or 2")?;
        let down = "CrossAttnDownBlock2D";
        let up = "CrossAttnUpBlock2D";
        let defaults = json!({
            "in_channels": 4, "out_channels": 4, "block_out_channels": [320, 640, 1280, 1280], "mid_block_type": "UNetMidBlock2DCrossAttn",
            "down_block_types": [down, down, down, "DownBlock2D"], "up_block_types": ["UpBlock2D", up, up, up], "cross_attention_dim": 1280,
        });
        fill_defaults(fields, &defaults);
        let levels = fields["block_out_channels"].as_array().map_or(0, Vec::len);
        // In this class, the field that is named for a head's size holds the number of heads.
        let heads = match fields.remove("attention_head_dim").unwrap_or_default() {
            Value::Null => json!(vec![8; levels]),
            list @ Value::Array(_) => list,
            count => json!(vec![count; levels]),
        };
        let heads = serde_json::from_value(heads).ok().filter(|heads: &Vec<usize>| heads.len() == levels);
        Ok(Self {
            width: fields["cross_attention_dim"].as_u64().context("cross_attention_dim must be one number")? as usize,
            heads: heads.context("attention_head_dim must be a number, or one for each of block_out_channels")?,
        })
    }
}
