//! `fewstep finetune`.

use std::path::Path;

use anyhow::{Context, Result};

use super::{ModelArguments, Results};
use crate::error::require;
use crate::{DEFAULT_MODEL, Progress, ScheduleOptions, Trained, Training};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep finetune --data my-pictures -o my-model
  fewstep finetune --data my-pictures -o my-model --lora-rank 8       on a board with 512 MB
  fewstep finetune --data my-pictures -o new --from-scratch small --process blurring

Ctrl-C saves and stops. After that, or after a crash, the same command resumes.")]
pub struct Arguments {
    #[command(flatten)]
    training: Training,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(Arguments { training, model, schedule }: Arguments, progress: &Progress, out: Results) -> Result<()> {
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
    let trained = crate::finetune(&model.model, model.options(schedule, progress), &training)?;
    let rest = if trained.steps < training.iterations { "; without --stop-at, the same command resumes" } else { "" };
    progress.note(&format!(
        "the held-out loss went from {:.5} to {:.5} in {} steps{rest}",
        trained.first_loss, trained.last_loss, trained.steps
    ));
    let Trained { steps, first_loss, last_loss } = trained;
    let path = training.output.to_string_lossy();
    out.print(
        &path,
        serde_json::json!({"path": path, "steps": steps, "first_loss": first_loss, "last_loss": last_loss}),
    )
}
