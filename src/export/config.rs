//! diffusers' configuration files. What cannot be honoured is refused by name.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::bundle::files;
use crate::process::{Schedule, ScheduleConfig};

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
    pub down_block_types: Vec<DownBlock>,
    pub mid_block_type: Option<MidBlock>,
    pub up_block_types: Vec<UpBlock>,
    pub block_out_channels: Vec<usize>,
    pub layers_per_block: usize,
    pub mid_block_scale_factor: f32,
    pub downsample_padding: i64,
    pub downsample_type: Resampler,
    pub upsample_type: Resampler,
    act_fn: Activation,
    /// The size of a head; `None` is one head.
    pub attention_head_dim: Option<usize>,
    pub norm_num_groups: usize,
    pub attn_norm_num_groups: Option<usize>,
    pub norm_eps: f32,
    pub resnet_time_scale_shift: TimeShift,
    pub add_attention: bool,
    pub num_train_timesteps: Option<usize>,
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

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum DownBlock {
    #[serde(rename = "DownBlock2D", alias = "UNetResDownBlock2D")]
    Plain,
    #[serde(rename = "AttnDownBlock2D", alias = "UNetResAttnDownBlock2D")]
    Attention,
    #[serde(rename = "ResnetDownsampleBlock2D")]
    Resnet,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
pub enum UpBlock {
    #[serde(rename = "UpBlock2D", alias = "UNetResUpBlock2D")]
    Plain,
    #[serde(rename = "AttnUpBlock2D", alias = "UNetResAttnUpBlock2D")]
    Attention,
    #[serde(rename = "ResnetUpsampleBlock2D")]
    Resnet,
}

#[derive(Deserialize)]
pub enum MidBlock {
    UNetMidBlock2D,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resampler {
    Conv,
    Resnet,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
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
            down_block_types: vec![DownBlock::Plain, DownBlock::Attention, DownBlock::Attention, DownBlock::Attention],
            mid_block_type: Some(MidBlock::UNetMidBlock2D),
            up_block_types: vec![UpBlock::Attention, UpBlock::Attention, UpBlock::Attention, UpBlock::Plain],
            block_out_channels: vec![224, 448, 672, 896],
            layers_per_block: 2,
            mid_block_scale_factor: 1.0,
            downsample_padding: 1,
            downsample_type: Resampler::Conv,
            upsample_type: Resampler::Conv,
            act_fn: Activation::Silu,
            attention_head_dim: Some(8),
            norm_num_groups: 32,
            attn_norm_num_groups: None,
            norm_eps: 1e-5,
            resnet_time_scale_shift: TimeShift::Default,
            add_attention: true,
            num_train_timesteps: None,
        }
    }
}

const OTHER_NETWORKS: &str = "tools/export.py exports any PyTorch network that maps (sample, timestep) to a prediction";
const MOST_LEVELS: usize = 12;
const WIDEST: usize = 1 << 16;

impl UNetConfig {
    pub fn read(path: &Path) -> Result<Self> {
        // For these two, null is a value of its own.
        let fields = set_fields(path, &["attention_head_dim", "mid_block_type"])?;
        Self::from_fields(fields).with_context(|| format!("cannot export the network in {}", path.display()))
    }

    fn from_fields(fields: Map<String, Value>) -> Result<Self> {
        let class = class_name(&fields).unwrap_or("UNet2DModel");
        ensure!(
            class == "UNet2DModel",
            "its _class_name is {class}, and only UNet2DModel is supported; {OTHER_NETWORKS}"
        );
        if let Some(field) =
            ["class_embed_type", "num_class_embeds"].into_iter().find(|&field| fields.contains_key(field))
        {
            bail!("it sets {field}, and class-conditional models are not supported; {OTHER_NETWORKS}");
        }
        let config: Self = files::parse(fields).map_err(|error| anyhow::anyhow!("{error}; {OTHER_NETWORKS}"))?;
        let (levels, down, up) =
            (config.block_out_channels.len(), config.down_block_types.len(), config.up_block_types.len());
        ensure!(
            (1..=MOST_LEVELS).contains(&levels),
            "block_out_channels has {levels} entries, but must have 1 to {MOST_LEVELS}"
        );
        ensure!(
            levels == down && levels == up,
            "block_out_channels, down_block_types and up_block_types have {levels}, {down} and {up} entries, but must have equally many"
        );
        ensure!(
            config.block_out_channels.iter().all(|width| (1..=WIDEST).contains(width)),
            "each of block_out_channels must be from 1 to {WIDEST}"
        );
        ensure!(
            config.out_channels == config.in_channels,
            "out_channels is {} but in_channels is {}; models that learn their variance or take a conditioning image are not supported",
            config.out_channels,
            config.in_channels
        );
        ensure!(
            (0..=1).contains(&config.downsample_padding),
            "downsample_padding is {}, but must be 0 or 1",
            config.downsample_padding
        );
        ensure!(config.mid_block_scale_factor != 0.0, "mid_block_scale_factor is 0");
        ensure!(config.norm_eps >= 0.0, "norm_eps is negative");
        ensure!(config.sample_size.is_some(), "sample_size is not set; set it to the size of the training images");
        Ok(config)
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

/// Reads a `scheduler_config.json`.
pub fn read_schedule(path: &Path) -> Result<ScheduleConfig> {
    const OTHER_PROCESSES: [&str; 6] = ["ScoreSde", "KarrasVe", "CMStochastic", "EDM", "FlowMatch", "CosineDPM"];
    let fields = set_fields(path, &[])?;
    let checked = || -> Result<ScheduleConfig> {
        let class = class_name(&fields).unwrap_or("DDPMScheduler").to_owned();
        ensure!(
            !OTHER_PROCESSES.iter().any(|other| class.starts_with(other)),
            "its _class_name is {class}, and only models trained on a schedule of betas are supported"
        );
        ensure!(
            fields.get("thresholding") != Some(&Value::Bool(true)),
            "thresholding is not supported; set it to false"
        );
        // Schedulers that do not know the option never clip, and diffusers converts them so.
        let clips_by_default = class.starts_with("DDPM") || class.starts_with("DDIM");
        let mut fields = fields.clone();
        fields.entry("clip_sample").or_insert(clips_by_default.into());
        let config: ScheduleConfig = files::parse(fields)?;
        Schedule::new(config.clone())?;
        Ok(config)
    };
    checked().with_context(|| format!("cannot use the schedule in {}", path.display()))
}

/// Refuses a pipeline whose network does not make pixels by itself.
pub fn check_pipeline(index: &Path) -> Result<()> {
    let fields = set_fields(index, &[])?;
    if let Some(part) = ["vae", "vqvae", "text_encoder", "transformer"]
        .into_iter()
        .find(|&part| fields.get(part).is_some_and(|class| !class[0].is_null()))
    {
        let class = class_name(&fields).unwrap_or("pipeline");
        bail!(
            "{} describes a {class} with a {part}; only unconditional models that work on pixels are supported",
            index.display()
        );
    }
    Ok(())
}

/// A file's fields, less those that are null and not `nullable`.
fn set_fields(path: &Path, nullable: &[&str]) -> Result<Map<String, Value>> {
    let mut fields = files::read_json(path)?;
    fields.retain(|name, value| !value.is_null() || nullable.contains(&name.as_str()));
    Ok(fields)
}

fn class_name(fields: &Map<String, Value>) -> Option<&str> {
    fields.get("_class_name")?.as_str()
}
