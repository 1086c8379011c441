//! `fewstep finetune`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fewstep::{DEFAULT_MODEL, Process, Progress, Trained, Training, Variance};

use crate::arguments::{ModelArguments, ScheduleArguments};
use crate::flags::{one_of, require};
use crate::terminal::Results;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep finetune --data my-pictures -o my-model
  fewstep finetune --data my-pictures -o my-model --lora-rank 8       on a board with 512 MB
  fewstep finetune --data my-pictures -o new --from-scratch small --process blurring

Ctrl-C saves and stops. After that, or after a crash, the same command resumes.")]
pub struct Arguments {
    /// A folder of pictures, which may have folders within it
    #[arg(long, value_name = "DIR")]
    data: PathBuf,
    /// The folder for the new model; an unfinished run in it is resumed
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Steps of the optimiser
    #[arg(long, value_name = "N", default_value_t = usual().iterations)]
    iterations: usize,
    /// Pictures in each step; a large batch takes more time, but no more memory
    #[arg(long, value_name = "N", default_value_t = usual().batch_size)]
    batch_size: usize,
    /// AdamW's rate [default: 0.0001 for all weights, otherwise 0.001]
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    learning_rate: Option<f64>,
    /// Decides the order of the pictures, the noise and any new weights
    #[arg(short, long, default_value_t = usual().seed)]
    seed: u64,
    /// Train a LoRA adapter of this rank, in a third of the memory [default: 8 for a model that takes a prompt]
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// One caption for all pictures, for a model that takes a prompt [default: a .txt file beside each]
    #[arg(short, long, value_name = "TEXT")]
    prompt: Option<String>,
    /// Train a new network: tiny, small, or a UNet2DModel's config.json
    #[arg(long, value_name = "CONFIG")]
    from_scratch: Option<PathBuf>,
    /// Train only a head for `generate --variance`: sn or npr
    #[arg(long, value_name = "NAME", value_parser = one_of::<Variance>())]
    variance: Option<Variance>,
    /// The forward process [default: the model's own]
    #[arg(long, value_name = "NAME", value_parser = one_of::<Process>())]
    process: Option<Process>,
    /// The final blur of --process blurring, in pixels [default: 20]
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    blur: Option<f64>,
    /// Seconds between checkpoints
    #[arg(long, value_name = "SECONDS", default_value_t = usual().checkpoint_every)]
    checkpoint_every: f64,
    /// Save and stop at this step, to resume later
    #[arg(long, value_name = "N")]
    stop_at: Option<usize>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleArguments,
}

/// For the library's defaults.
fn usual() -> Training {
    Training::new("", "")
}

impl Arguments {
    fn training(&self) -> Training {
        Training {
            data: self.data.clone(),
            output: self.output.clone(),
            iterations: self.iterations,
            batch_size: self.batch_size,
            learning_rate: self.learning_rate,
            seed: self.seed,
            lora_rank: self.lora_rank,
            prompt: self.prompt.clone(),
            from_scratch: self.from_scratch.clone(),
            variance: self.variance,
            process: self.process,
            blur: self.blur,
            checkpoint_every: self.checkpoint_every,
            stop_at: self.stop_at,
        }
    }
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let training = arguments.training();
    let model = &arguments.model;
    require!(
        training.from_scratch.is_none() || model.model == Path::new(DEFAULT_MODEL),
        "--from-scratch makes a new network, so it takes no --model"
    );
    let canceller = progress.canceller();
    // A second Ctrl-C does not wait for the checkpoint.
    let stop = move || {
        if canceller.cancel() {
            std::process::exit(130)
        }
    };
    ctrlc::set_handler(stop).context("cannot catch Ctrl-C")?;
    let trained = fewstep::finetune(&model.model, model.options(arguments.schedule.options(), progress), &training)?;
    let Trained { steps, first_loss, last_loss, .. } = trained;
    let rest = if steps < training.iterations { "; without --stop-at, the same command resumes" } else { "" };
    progress.note(format!("the held-out loss went from {first_loss:.5} to {last_loss:.5} in {steps} steps{rest}"));
    let path = training.output.to_string_lossy();
    out.print(
        &path,
        serde_json::json!({"path": path, "steps": steps, "first_loss": first_loss, "last_loss": last_loss}),
    )
}
