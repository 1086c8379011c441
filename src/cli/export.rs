//! `fewstep export`.

use std::path::PathBuf;

use anyhow::Result;
use fewstep::{ExportOptions, InstructionSet, Precision, Progress};

use crate::arguments::ScheduleArguments;
use crate::flags::one_of;
use crate::terminal::Results;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("packing").multiple(true))]
#[command(after_help = "Examples:
  fewstep export google/ddpm-cifar10-32 -o cifar
  fewstep export cifar -o cifar-for-pi --pack neon,neon-fp16    for a Raspberry Pi 4 and 5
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
    /// Also store a TensorRT engine for this machine's GPU, for this many images at a time
    #[arg(long, value_name = "COUNT", num_args = 0..=1, default_missing_value = "1", group = "packing",
          value_parser = clap::value_parser!(u32).range(1..))]
    pack_tensorrt: Option<u32>,
    /// Write a diffusers folder, not a bundle
    #[arg(long, conflicts_with = "packing")]
    diffusers: bool,
    /// The precisions to pack
    #[arg(long, value_name = "NAMES", default_value = "auto", value_delimiter = ',', requires = "packing", value_parser = one_of::<Precision>())]
    precision: Vec<Precision>,
    #[command(flatten)]
    schedule: ScheduleArguments,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let schedule = arguments.schedule.options();
    if arguments.diffusers {
        fewstep::export_diffusers(&arguments.model, &arguments.output, &schedule, progress)?;
        return out.path(&arguments.output);
    }
    let options = ExportOptions {
        schedule,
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
