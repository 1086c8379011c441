//! The `fewstep` command: arguments, progress and messages, on the library's public interface.
//! Results go to standard output, all else to standard error.

mod animation;
mod arguments;
mod bench;
mod cache;
mod export;
#[cfg(feature = "train")]
mod finetune;
mod flags;
mod generate;
mod generate_arguments;
mod generator;
mod info;
mod input_pictures;
mod layout;
mod output;
mod parameters;
mod prompts;
mod provenance;
mod remake;
mod sheet;
mod terminal;
mod tune;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use fewstep::{Interrupted, InvalidRequest, Progress};

use crate::terminal::Results;

/// Makes images with diffusion models on small offline machines.
#[derive(Parser)]
#[command(
    name = "fewstep",
    version,
    after_help = "Examples:
  fewstep generate
  fewstep generate -m stabilityai/sd-turbo -p \"a lighthouse at dusk\"
  fewstep finetune --data my-pictures -o my-model"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Scripts")]
    json: bool,
    /// Show no progress and no notes
    #[arg(short, long, global = true, help_heading = "Scripts")]
    quiet: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Make images
    Generate(generate_arguments::GenerateArguments),
    /// Write a model as a bundle, to copy to another machine or to run elsewhere
    Export(export::Arguments),
    /// Fit a solver to a model, so that it needs half the evaluations
    Tune(tune::Arguments),
    /// Train a model on your own pictures
    #[cfg(feature = "train")]
    Finetune(finetune::Arguments),
    /// Time one evaluation of a model, and list its layers by cost
    Bench(bench::Arguments),
    /// Show a model, this machine's back ends and the caches, or the command that made a picture
    Info(info::Arguments),
    /// List or clean what fewstep has made from models
    #[command(subcommand)]
    Cache(cache::Arguments),
    /// Print a shell's completions
    #[command(
        after_help = "Examples:\n  fewstep completions bash > ~/.local/share/bash-completion/completions/fewstep"
    )]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

/// The exit code is 2 for a wrong call, 130 for an interruption and 1 for a failure.
fn main() -> ExitCode {
    let Arguments { command, json, quiet } = Arguments::parse();
    let progress = if quiet { Progress::default() } else { terminal::progress() };
    let out = Results { json };
    let result = match command {
        Command::Generate(arguments) => generate::run(arguments, &progress, out),
        Command::Export(arguments) => export::run(arguments, &progress, out),
        Command::Tune(arguments) => tune::run(arguments, &progress, out),
        #[cfg(feature = "train")]
        Command::Finetune(arguments) => finetune::run(arguments, &progress, out),
        Command::Bench(arguments) => bench::run(arguments, &progress, out),
        Command::Info(arguments) => info::run(arguments, &progress, out),
        Command::Cache(arguments) => cache::run(arguments, out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "fewstep", &mut script);
            let script = String::from_utf8_lossy(&script);
            out.print(&script, &script)
        }
    };
    // Dropping it clears the bar, which would otherwise cut into the message.
    drop(progress);
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::report(&error);
    ExitCode::from(if error.is::<InvalidRequest>() {
        2
    } else if error.is::<Interrupted>() {
        130
    } else {
        1
    })
}
