//! The configuration of diffusers' U-Nets. What cannot be honoured is refused by name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::conditional_config::{ConditionalConfig, PerLevel};
use crate::checkpoint::config::{check_widths, class_name, without_nulls};
use crate::error::{Field, message};
use crate::files;

/// The fields of `UNet2DModel`, with its defaults.
#[derive(Deserialize)]
#[serde(default)]
pub struct UNetConfig {
    sample_size: Option<SampleSize>,
    pub in_channels: usize,
    pub out_channels: usize,
    pub center_input_sample: bool,
    pub time_embedding_type: TimeEmbedding,
    pub time_embedding_dim: Option<usize>,
    pub freq_shift: f64,
    pub flip_sin_to_cos: bool,
    pub down_block_types: Vec<BlockName<false>>,
    pub mid_block_type: Option<MidBlock>,
    pub up_block_types: Vec<BlockName<true>>,
    pub block_out_channels: Vec<usize>,
    pub layers_per_block: PerLevel<usize>,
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
    pub conditional: Option<ConditionalConfig>,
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
            layers_per_block: PerLevel::All(2),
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
            conditional: None,
        }
    }
}

const OTHER_NETWORKS: &str = "tools/export.py exports any PyTorch network that maps (sample, timestep) to a prediction";
const MOST_LAYERS: usize = 64;

impl UNetConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let fields = files::read_json(path)?;
        Self::from_fields(fields).with_context(|| format!("cannot export the network in {}", path.display()))
    }

    pub fn from_fields(fields: Map<String, Value>) -> Result<Self> {
        // For these two, null is a value of its own.
        let mut fields = without_nulls(fields, &["attention_head_dim", "mid_block_type"]);
        let conditional = match class_name(&fields).unwrap_or("UNet2DModel") {
            "UNet2DModel" => None,
            "UNet2DConditionModel" => Some(ConditionalConfig::take(&mut fields)?),
            "ControlNetModel" => bail!(message!("it is a ControlNet; give it to ", Field::ControlNet)),
            class if class.starts_with("Autoencoder") => {
                bail!(message!("it is an autoencoder; give it to ", Field::Vae))
            }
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
        let config = Self { conditional, ..config };
        config.check()?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let levels = self.block_out_channels.len();
        let down = self.down_block_types.len();
        let up = self.up_block_types.len();
        check_widths("block_out_channels", &self.block_out_channels)?;
        self.layers_per_block.check("layers_per_block", levels)?;
        ensure!(
            (0..levels).all(|level| *self.layers_per_block.at(level) <= MOST_LAYERS),
            "layers_per_block is above {MOST_LAYERS}"
        );
        if let Some(conditional) = &self.conditional {
            conditional.check(levels, &self.layers_per_block)?;
        }
        ensure!(
            levels == down && levels == up,
            "block_out_channels, down_block_types and up_block_types have {levels}, {down} and {up} entries, but must have equally many"
        );
        ensure!(
            self.out_channels == self.in_channels || self.is_for_inpainting(),
            "out_channels is {} but in_channels is {}; models that learn their variance or take a conditioning image, other than for inpainting, are not supported",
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
            Some(SampleSize::Square(side)) => [self.out_channels, side, side],
            Some(SampleSize::Oblong([height, width])) => [self.out_channels, height, width],
            None => [self.out_channels, 0, 0],
        }
    }

    /// Whether it reads a mask and the latent of a masked picture after the sample.
    pub fn is_for_inpainting(&self) -> bool {
        self.conditional.is_some() && self.in_channels.checked_sub(1) == self.out_channels.checked_mul(2)
    }

    /// Whether it doubles a map to the size of the next skip connection, as only a conditional one does. Its
    /// downsampling must then round up.
    pub fn takes_any_size(&self) -> bool {
        let is_convolved = |block: Block| matches!(block, Block::Plain | Block::CrossAttention);
        self.conditional.is_some()
            && self.downsample_padding == 1
            && self.down_block_types.iter().all(|name| is_convolved(name.0))
            && self.up_block_types.iter().all(|name| is_convolved(name.0))
    }

    /// Each level but the last halves the image.
    pub fn size_multiple(&self) -> usize {
        if self.takes_any_size() { 1 } else { 1 << (self.block_out_channels.len() - 1) }
    }
}
