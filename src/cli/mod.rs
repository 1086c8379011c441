//! Arguments, progress and messages. Results go to standard output, all else to standard error.

mod bench;
mod export;
mod finetune;
mod generate;
mod info;
mod output;
mod terminal;
mod tune;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use crate::{DEFAULT_MODEL, DeviceOptions, Interrupted, InvalidRequest, LoadOptions, Model, Progress, ScheduleOptions};

/// Makes images with diffusion models on small offline machines.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make images
    Generate(generate::Arguments),
    /// Write a model as a bundle, to copy to another machine or to run elsewhere
    Export(export::Arguments),
    /// Fit a solver to a model, so that it needs half the evaluations
    Tune(tune::Arguments),
    /// Train a model on your own pictures
    Finetune(finetune::Arguments),
    /// Time one evaluation of a model, and list its layers by cost
    Bench(bench::Arguments),
    /// Show a model, this machine's back ends and the caches
    Info(info::Arguments),
}

/// A model and how to run it.
#[derive(Args)]
#[command(next_help_heading = "Model")]
struct ModelArguments {
    /// A bundle, a diffusers folder, an .onnx file or a Hugging Face id
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// Width in pixels [default: the model's own]
    #[arg(short = 'W', long, value_name = "PX")]
    width: Option<usize>,
    /// Height in pixels [default: the model's own]
    #[arg(short = 'H', long, value_name = "PX")]
    height: Option<usize>,
    /// A LoRA adapter to merge into the model
    #[arg(long, value_name = "FILE")]
    lora: Option<PathBuf>,
    /// Another autoencoder, such as the fast madebyollin/taesd: a folder or a Hugging Face id
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceOptions,
}

impl ModelArguments {
    fn options(&self, schedule: ScheduleOptions, progress: &Progress) -> LoadOptions {
        let Self { width, height, lora, vae, device, .. } = self;
        LoadOptions {
            width: *width,
            height: *height,
            lora: lora.clone(),
            vae: vae.clone(),
            device: device.clone(),
            schedule,
            progress: progress.clone(),
        }
    }

    fn load(&self, schedule: ScheduleOptions, progress: &Progress) -> Result<Model> {
        Model::load(&self.model, self.options(schedule, progress))
    }
}

/// Runs the command line. The exit code is 2 for a wrong call, 130 for an interruption and 1 for a failure.
pub fn run() -> ExitCode {
    let command = Arguments::parse().command;
    let progress = terminal::progress();
    let result = match command {
        Command::Generate(arguments) => generate::run(arguments, &progress),
        Command::Export(arguments) => export::run(arguments, &progress),
        Command::Tune(arguments) => tune::run(arguments, &progress),
        Command::Finetune(arguments) => finetune::run(arguments, &progress),
        Command::Bench(arguments) => bench::run(arguments, &progress),
        Command::Info(arguments) => info::run(arguments),
    };
    // Dropping it clears the bar, which would otherwise cut into the message.
    drop(progress);
    let Err(error) = result else { return ExitCode::SUCCESS };
    // There is nowhere left to report a failure to write this.
    let _ = writeln!(std::io::stderr(), "error: {error:#}");
    ExitCode::from(if error.is::<InvalidRequest>() {
        2
    } else if error.is::<Interrupted>() {
        130
    } else {
        1
    })
}
