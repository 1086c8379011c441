//! The options that several subcommands share.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use fewstep::picture::Photo;
use fewstep::{
    Adapter, Backend, BetaSchedule, DEFAULT_MODEL, DeviceOptions, InstructionSet, LoadOptions, Model, Precision,
    Prediction, Progress, Request, ScheduleOptions,
};

use crate::flags::one_of;

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArguments {
    /// A checkpoint's file or folder, a bundle, an .onnx file, a Hugging Face id, or a short name that `info` lists
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    pub model: PathBuf,
    /// Width in pixels [default: the model's own]
    #[arg(short = 'W', long, value_name = "PX")]
    pub width: Option<usize>,
    /// Height in pixels [default: the model's own]
    #[arg(short = 'H', long, value_name = "PX")]
    pub height: Option<usize>,
    /// An adapter, with a strength after a colon if that is not 1; repeat it to stack several
    #[arg(long, value_name = "FILE[:STRENGTH]", value_parser = PathBufValueParser::new().map(adapter))]
    pub lora: Vec<Adapter>,
    /// A textual inversion, which a prompt calls by its file's stem; repeat it for several
    #[arg(long, value_name = "FILE")]
    pub embedding: Vec<PathBuf>,
    /// Another autoencoder, such as the fast madebyollin/taesd: a file, a folder or a Hugging Face id
    #[arg(long, value_name = "MODEL", alias = "taesd")]
    pub vae: Option<PathBuf>,
    /// A ControlNet, which reads --control-image: a file, a folder or a Hugging Face id
    #[arg(long, value_name = "MODEL")]
    pub control_net: Option<PathBuf>,
    #[command(flatten)]
    pub device: DeviceArguments,
}

/// A colon is part of the name if a file has that name, or if no number follows it.
pub fn adapter(argument: PathBuf) -> Adapter {
    let with_strength = || {
        let (path, strength) = argument.to_str().filter(|_| !argument.exists())?.rsplit_once(':')?;
        Some(Adapter::new(path).with_strength(strength.parse().ok()?))
    };
    with_strength().unwrap_or_else(|| Adapter::new(&argument))
}

impl ModelArguments {
    pub fn options(&self, schedule: ScheduleOptions, progress: &Progress) -> LoadOptions {
        LoadOptions {
            width: self.width,
            height: self.height,
            lora: None,
            adapters: self.lora.clone(),
            lora_dir: None,
            embeddings: self.embedding.clone(),
            vae: self.vae.clone(),
            control_net: self.control_net.clone(),
            device: self.device.options(),
            schedule,
            progress: progress.clone(),
        }
    }

    pub fn load(&self, schedule: ScheduleOptions, progress: &Progress) -> Result<Model> {
        Model::load(&self.model, self.options(schedule, progress))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Conditioning")]
pub struct ConditioningArguments {
    /// Read brackets, BREAK and <lora:...> in a prompt as text
    #[arg(long)]
    pub plain_prompt: bool,
    /// The text encoder's layer to read, counted back from 1 for the last [default: the model's own]
    #[arg(long, value_name = "N")]
    pub clip_skip: Option<usize>,
    /// The edges, depth or pose that the ControlNet follows; it is scaled and cropped to the image's size
    #[arg(long, value_name = "IMAGE", requires = "control_net")]
    pub control_image: Option<PathBuf>,
    /// How closely the ControlNet is followed [default: 1]
    #[arg(long, value_name = "F", requires = "control_image", allow_negative_numbers = true)]
    pub control_strength: Option<f64>,
}

impl ConditioningArguments {
    /// Without the control image and its strength, since that is fitted to the model once it is loaded.
    pub fn request(&self) -> Request {
        Request { plain_prompt: self.plain_prompt, clip_skip: self.clip_skip, ..Default::default() }
    }

    /// Gives the request the control image, in this shape.
    pub fn add_control(&self, request: &mut Request, photo: &Photo, shape: [usize; 3]) -> Result<()> {
        request.control_image = Some(photo.to_image(shape)?);
        request.control_strength = self.control_strength;
        Ok(())
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArguments {
    /// What runs the network
    #[arg(long, default_value_t, value_name = "NAME", value_parser = one_of::<Backend>())]
    pub backend: Backend,
    /// The arithmetic of the network
    #[arg(long, default_value_t, value_name = "NAME", value_parser = one_of::<Precision>())]
    pub precision: Precision,
    /// CPU threads [default: one for each core]
    #[arg(short, long, value_name = "N")]
    pub threads: Option<usize>,
    /// The CPU instructions to use [default: the fastest that this CPU has]
    #[arg(long, value_name = "NAME", value_parser = one_of::<InstructionSet>())]
    pub instructions: Option<InstructionSet>,
    /// Hold only the running layer's weights, and keep large feature maps on the disk; on ONNX Runtime, hold one network at a time [default: when the model would not fit]
    #[arg(long)]
    pub low_memory: bool,
}

impl DeviceArguments {
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions {
            backend: self.backend,
            precision: self.precision,
            threads: self.threads,
            instructions: self.instructions,
            low_memory: self.low_memory,
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Schedule (a bare .onnx file has DDPM's; these override any model's)")]
pub struct ScheduleArguments {
    /// A diffusers scheduler_config.json to take the schedule from
    #[arg(long, value_name = "FILE")]
    pub scheduler_config: Option<PathBuf>,
    /// How the training noise grows
    #[arg(long, value_name = "NAME", value_parser = one_of::<BetaSchedule>())]
    pub beta_schedule: Option<BetaSchedule>,
    /// Beta at the first training step
    #[arg(long, value_name = "F")]
    pub beta_start: Option<f64>,
    /// Beta at the last training step
    #[arg(long, value_name = "F")]
    pub beta_end: Option<f64>,
    /// The number of training steps
    #[arg(long, value_name = "N")]
    pub train_timesteps: Option<usize>,
    /// What the network predicts
    #[arg(long, value_name = "NAME", value_parser = one_of::<Prediction>())]
    pub prediction: Option<Prediction>,
}

impl ScheduleArguments {
    pub fn options(&self) -> ScheduleOptions {
        ScheduleOptions {
            scheduler_config: self.scheduler_config.clone(),
            beta_schedule: self.beta_schedule,
            beta_start: self.beta_start,
            beta_end: self.beta_end,
            train_timesteps: self.train_timesteps,
            prediction: self.prediction,
        }
    }
}
