//! `fewstep export`.

use std::path::PathBuf;

use anyhow::Result;

use super::Results;
use crate::backend::{cpu, ort};
use crate::bundle::{Bundle, cache};
use crate::export::{Source, diffusers};
use crate::{InstructionSet, Precision, Progress, ScheduleOptions};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("packing").multiple(true))]
#[command(after_help = "Examples:
  fewstep export google/ddpm-cifar10-32 -o cifar
  fewstep export cifar -o cifar-for-pi --pack neon,neon-fp16    for a Raspberry Pi 4 and 5
  fewstep export my-model -o for-python --diffusers")]
pub struct Arguments {
    /// A diffusers folder, an .onnx file, a Hugging Face id or a bundle
    model: PathBuf,
    /// The folder to create
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Also store the weights as the CPU back end reads them, for these instruction sets
    /// [default: this machine's]
    #[arg(long, value_name = "SETS", num_args = 0..=1, value_delimiter = ',', group = "packing")]
    pack: Option<Vec<InstructionSet>>,
    /// Also store a TensorRT engine for this machine's GPU, for this many images at a time
    #[arg(long, value_name = "COUNT", num_args = 0..=1, default_missing_value = "1", group = "packing",
          value_parser = clap::value_parser!(u32).range(1..))]
    pack_tensorrt: Option<u32>,
    /// Write a diffusers folder, not a bundle
    #[arg(long, conflicts_with = "packing")]
    diffusers: bool,
    /// The precisions to pack
    #[arg(long, value_name = "NAMES", default_value = "auto", value_delimiter = ',', requires = "packing")]
    precision: Vec<Precision>,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    if arguments.diffusers {
        cache::repairing(progress, || {
            let bundle = Source::find(&arguments.model)?.bundle(progress)?;
            let mut manifest = bundle.manifest().clone();
            arguments.schedule.apply(&mut manifest)?;
            manifest.note_assumptions(progress);
            diffusers::write(&bundle, &manifest.schedule, &arguments.output)
        })?;
        return out.path(&arguments.output);
    }
    let sets =
        arguments.pack.map_or(Vec::new(), |sets| if sets.is_empty() { vec![InstructionSet::best()] } else { sets });
    let pack = |bundle: &Bundle| {
        for (network, &precision) in
            bundle.networks().flat_map(|network| std::iter::repeat(network).zip(&arguments.precision))
        {
            let signature = bundle.manifest().signature_of(network.role, bundle.manifest().sample_shape);
            sets.iter().try_for_each(|&set| cpu::pack_into_bundle(network, &signature, (set, precision), progress))?;
            if let Some(count) = arguments.pack_tensorrt {
                ort::pack_tensorrt(network, &signature, count as usize, precision, progress)?;
            }
        }
        Ok(())
    };
    let bundle =
        Source::find(&arguments.model)?.export(&arguments.output, Some(&arguments.schedule), progress, pack)?;
    out.path(bundle.folder())
}
