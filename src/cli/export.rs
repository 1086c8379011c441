//! `fewstep export`.

use std::path::PathBuf;

use anyhow::Result;

use super::terminal;
use crate::backend::cpu;
use crate::bundle::Bundle;
use crate::export::Source;
use crate::{InstructionSet, Precision, Progress, ScheduleOptions};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep export google/ddpm-cifar10-32 -o cifar
  fewstep export cifar -o cifar-for-pi --pack neon,neon-fp16    for a Raspberry Pi 4 and 5")]
pub struct Arguments {
    /// A diffusers folder, an .onnx file, a Hugging Face id or a bundle
    model: PathBuf,
    /// The folder to create
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Also store the weights as the CPU back end reads them, for these instruction sets
    /// [default: this machine's]
    #[arg(long, value_name = "SETS", num_args = 0..=1, value_delimiter = ',')]
    pack: Option<Vec<InstructionSet>>,
    /// The precisions to pack
    #[arg(long, value_name = "NAMES", default_value = "auto", value_delimiter = ',', requires = "pack")]
    precision: Vec<Precision>,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(arguments: Arguments, progress: &Progress) -> Result<()> {
    let sets =
        arguments.pack.map_or(Vec::new(), |sets| if sets.is_empty() { vec![InstructionSet::best()] } else { sets });
    let pack = |bundle: &Bundle| {
        for &set in &sets {
            arguments
                .precision
                .iter()
                .try_for_each(|&precision| cpu::pack_into_bundle(bundle, set, precision, progress))?;
        }
        Ok(())
    };
    let bundle = Source::find(&arguments.model)?.export(&arguments.output, &arguments.schedule, progress, pack)?;
    terminal::print(bundle.folder().display())
}
