//! `fewstep export`.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use fewstep::{Adapter, ExportOptions, InstructionSet, Precision, Preset, Progress, Sampler};

use crate::arguments::{self, ScheduleArguments};
use crate::flags::one_of;
use crate::terminal::Results;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("packing").multiple(true))]
#[command(after_help = "Examples:
  fewstep export google/ddpm-cifar10-32 -o cifar
  fewstep export cifar -o cifar-for-pi --pack neon,neon-fp16    for a Raspberry Pi 4 and 5
  fewstep export sdxs -o frame -W 800 -H 480 --pack neon --only-packed --precision int8
  fewstep export my-model -o for-python --diffusers")]
pub struct Arguments {
    /// A checkpoint's file or folder, an .onnx file, a Hugging Face id, a short name or a bundle
    model: PathBuf,
    /// The folder to create
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Also store the weights as the CPU back end reads them, for these instruction sets
    /// [default: this machine's]
    #[arg(long, value_name = "SETS", num_args = 0..=1, value_delimiter = ',', group = "packing", value_parser = one_of::<InstructionSet>())]
    pack: Option<Vec<InstructionSet>>,
    /// Leave out the weights, and keep only their packs, which serve any size
    #[arg(long, requires = "pack", conflicts_with = "pack_tensorrt")]
    only_packed: bool,
    /// Also store a TensorRT engine for this machine's GPU, for this many images at a time
    #[arg(long, value_name = "COUNT", num_args = 0..=1, default_missing_value = "1", group = "packing",
          value_parser = clap::value_parser!(u32).range(1..))]
    pack_tensorrt: Option<u32>,
    /// Write a diffusers folder, not a bundle
    #[arg(long, conflicts_with_all = ["packing", "width", "height", "lora", "vae", "steps", "sampler", "cfg_scale"])]
    diffusers: bool,
    /// The precisions to pack
    #[arg(long, value_name = "NAMES", default_value = "auto", value_delimiter = ',', requires = "packing", value_parser = one_of::<Precision>())]
    precision: Vec<Precision>,
    #[command(flatten)]
    defaults: DefaultArguments,
    #[command(flatten)]
    schedule: ScheduleArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The bundle's defaults")]
struct DefaultArguments {
    /// Width in pixels
    #[arg(short = 'W', long, value_name = "PX")]
    width: Option<usize>,
    /// Height in pixels
    #[arg(short = 'H', long, value_name = "PX")]
    height: Option<usize>,
    /// An adapter to merge into the weights, with a strength after a colon; repeat it to stack several
    #[arg(long, value_name = "FILE[:STRENGTH]", value_parser = PathBufValueParser::new().map(arguments::adapter))]
    lora: Vec<Adapter>,
    /// Another autoencoder, in place of the model's own
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    /// Network evaluations for each image
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
    /// The way from noise to image
    #[arg(long, value_name = "NAME", value_parser = one_of::<Sampler>(), hide_possible_values = true)]
    sampler: Option<Sampler>,
    /// How closely to follow the prompt
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    cfg_scale: Option<f64>,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let schedule = arguments.schedule.options();
    if arguments.diffusers {
        fewstep::export_diffusers(&arguments.model, &arguments.output, &schedule, progress)?;
        return out.path(&arguments.output);
    }
    let DefaultArguments { width, height, lora, vae, steps, sampler, cfg_scale } = arguments.defaults;
    let options = ExportOptions {
        schedule,
        preset: Preset { width, height, steps, sampler, cfg_scale },
        adapters: lora,
        vae,
        only_packed: arguments.only_packed,
        pack: match arguments.pack {
            Some(sets) if sets.is_empty() => vec![InstructionSet::best()],
            sets => sets.unwrap_or_default(),
        },
        pack_tensorrt: arguments.pack_tensorrt.map(|count| count as usize),
        precisions: arguments.precision,
        progress: progress.clone(),
    };
    fewstep::export(&arguments.model, &arguments.output, &options)?;
    out.path(&arguments.output)
}
