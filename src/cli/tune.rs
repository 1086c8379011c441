//! `fewstep tune`.

use std::path::PathBuf;

use anyhow::Result;
use fewstep::picture::Photo;
use fewstep::{Progress, Request, SolverOptions, SolverScores, Tuner, Variance};
use serde_json::json;

use crate::arguments::{ConditioningArguments, ModelArguments, ScheduleArguments};
use crate::flags::{invalid, one_of};
use crate::terminal::Results;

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
    #[arg(long, value_name = "N", default_value_t = SolverOptions::new(1).grids, requires = "steps")]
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
    #[arg(long, value_name = "NAME", group = "work", value_parser = one_of::<Variance>())]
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
    conditioning: ConditioningArguments,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleArguments,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    if let Some(head) = arguments.variance.filter(|&variance| variance != Variance::Analytic) {
        return Err(invalid(format!(
            "--variance {head} is trained, not estimated; use `fewstep finetune --variance {head}`"
        )));
    }
    let model = arguments.model.load(arguments.schedule.options(), progress)?;
    let mut request = Request { cfg_scale: arguments.cfg_scale, ..arguments.conditioning.request() };
    if let Some(path) = &arguments.conditioning.control_image {
        arguments.conditioning.add_control(&mut request, &Photo::open(path)?, model.shape())?;
    }
    let mut session = model.session()?;
    let mut tuner = Tuner::for_request(&mut session, &arguments.prompt, &request)?;
    if let Some(steps) = arguments.steps {
        let options = SolverOptions {
            steps,
            trajectories: arguments.trajectories,
            grids: arguments.grids,
            times: arguments.times,
            refine: arguments.refine,
            resume: arguments.resume,
        };
        print_scores(tuner.fit_solver(&options)?, out)?;
    }
    if arguments.variance.is_some() {
        let path = tuner.estimate_variances(arguments.data.as_deref())?.display().to_string();
        out.print(format!("kept as {path}"), json!({"path": path}))?;
    }
    Ok(())
}

fn print_scores(scores: SolverScores, out: Results) -> Result<()> {
    let SolverScores { seeds, fitted_db, rival, rival_db, path, .. } = scores;
    let path = path.map(|path| path.display().to_string());
    let lines = [
        format!("mean PSNR against the accurate image, on {seeds} seeds that were not fitted on:"),
        format!("{fitted_db:6.1} dB  the new solver"),
        format!("{rival_db:6.1} dB  {rival}"),
        path.as_ref().map_or("it does not win, so it was not kept".into(), |path| format!("kept as {path}")),
    ];
    let value = json!({"path": path, "seeds": seeds, "fitted_db": fitted_db, "rival": rival, "rival_db": rival_db});
    out.print(lines.join("\n"), value)
}
