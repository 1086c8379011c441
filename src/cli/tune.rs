//! `fewstep tune`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::{ModelArguments, Results};
use crate::tune::{self, Effort, Outcome, Subject};
use crate::{InvalidRequest, Progress, ScheduleOptions, Variance};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("work").required(true).multiple(true))]
#[command(after_help = "Examples:
  fewstep tune -m my-model --steps 5
  fewstep tune -m my-model --variance analytic --data my-pictures")]
pub struct Arguments {
    /// Fit a solver that makes this many evaluations
    #[arg(long, value_name = "N", group = "work")]
    steps: Option<usize>,
    /// Accurate trajectories to fit to [default: 64, or fewer for large images]
    #[arg(long, value_name = "N", requires = "steps")]
    trajectories: Option<usize>,
    /// Choices of times to try
    #[arg(long, value_name = "N", default_value_t = 12, requires = "steps")]
    grids: usize,
    /// Evaluate near these timesteps, noisiest first, in place of searching
    #[arg(long, value_name = "T,..", value_delimiter = ',', requires = "steps", conflicts_with = "grids")]
    times: Vec<f64>,
    /// Then take this many steps of gradient descent through the network
    #[arg(long, value_name = "N", default_value_t = 0, requires = "steps")]
    refine: usize,
    /// Go on from the solver in use, in place of fitting a new one
    #[arg(long, requires = "steps", conflicts_with_all = ["grids", "times"])]
    resume: bool,
    /// Estimate what `generate --variance` needs
    #[arg(long, value_name = "NAME", group = "work")]
    variance: Option<Variance>,
    /// A folder of pictures to estimate the variance from [default: the model's own samples]
    #[arg(long, value_name = "DIR", requires = "variance")]
    data: Option<PathBuf>,
    /// A prompt to tune under; repeat it for several [default: eight varied ones]
    #[arg(short, long, value_name = "TEXT")]
    prompt: Vec<String>,
    /// The guidance scale to tune for [default: the model's own]
    #[arg(long, value_name = "F")]
    cfg_scale: Option<f64>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    if let Some(head) = arguments.variance.filter(|&variance| variance != Variance::Analytic) {
        return Err(InvalidRequest(format!(
            "--variance {head} is trained, not estimated; use `fewstep finetune --variance {head}`"
        ))
        .into());
    }
    let mut model = arguments.model.load(arguments.schedule, progress)?;
    let mut subject = Subject::new(&mut model, arguments.prompt, arguments.cfg_scale)?;
    if let Some(steps) = arguments.steps {
        let outcome = tune::fit_solver(
            &mut subject,
            steps,
            Effort {
                trajectories: arguments.trajectories,
                grids: arguments.grids,
                times: &arguments.times,
                rounds: arguments.refine,
                resumes: arguments.resume,
            },
        )?;
        let Outcome { seeds, fitted_db, rival, rival_db, path } = outcome;
        let path = path.map(|path| path.display().to_string());
        let verdict =
            path.as_ref().map_or("it does not win, so it was not kept".into(), |path| format!("kept as {path}"));
        let scores = format!("{fitted_db:6.1} dB  the new solver\n{rival_db:6.1} dB  {rival}");
        out.print(
            format!(
                "mean PSNR against the accurate image, on {seeds} seeds that were not fitted on:\n{scores}\n{verdict}"
            ),
            json!({"path": path, "seeds": seeds, "fitted_db": fitted_db, "rival": rival, "rival_db": rival_db}),
        )?;
    }
    if arguments.variance.is_some() {
        let path = tune::estimate_variances(&mut subject, arguments.data.as_deref())?.display().to_string();
        out.print(format!("kept as {path}"), json!({"path": path}))?;
    }
    Ok(())
}
