//! What a user changes in a model's schedule.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::bundle::{Assumption, Manifest};
use crate::checkpoint::{PipelineIndex, scheduler};
use crate::error::{Field, message, require};
use crate::family;
use crate::process::{BetaSchedule, Prediction, ScheduleConfig};

/// Changes to the schedule that a model comes with. A bare ONNX file comes with DDPM's.
#[derive(Clone, Debug, Default)]
pub struct ScheduleOptions {
    /// A diffusers `scheduler_config.json` to take the schedule from.
    pub scheduler_config: Option<PathBuf>,
    /// How the training noise grows.
    pub beta_schedule: Option<BetaSchedule>,
    /// β at the first training step.
    pub beta_start: Option<f64>,
    /// β at the last training step.
    pub beta_end: Option<f64>,
    /// The number of training steps.
    pub train_timesteps: Option<usize>,
    /// What the network predicts.
    pub prediction: Option<Prediction>,
}

impl ScheduleOptions {
    /// Puts these options into a model's settings. Fails if its noise levels are then still unknown.
    pub(crate) fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        if let Some(path) = &self.scheduler_config {
            scheduler::read(path, &PipelineIndex::default())?.apply_to(manifest);
            family::of(manifest)?.adjust_schedule(&mut manifest.schedule);
        }
        self.change(&mut manifest.schedule)?;
        let is_probed = |assumption: &Assumption| matches!(assumption, Assumption::ProbedPrediction(_));
        if manifest.assumed.iter().any(is_probed) {
            family::of(manifest)?.follow_prediction(manifest);
        }
        manifest.assumed.retain(|assumption| !self.settles(assumption));
        let name = &manifest.name;
        ensure!(
            !manifest.assumed.contains(&Assumption::MissingScheduler),
            message!(
                "{name} has no scheduler/scheduler_config.json, so its noise levels are unknown; fetch that file again, name one with ",
                Field::SchedulerConfig,
                ", or give all of ",
                Assumption::beta_fields()
            )
        );
        Ok(())
    }

    fn gives_an_end(&self) -> bool {
        self.beta_start.is_some() || self.beta_end.is_some()
    }

    /// Whether these options state what was assumed.
    fn settles(&self, assumption: &Assumption) -> bool {
        let states_betas = match self.beta_schedule {
            Some(BetaSchedule::Cosine) => true,
            Some(_) => self.beta_start.is_some() && self.beta_end.is_some(),
            None => false,
        };
        // "The linear schedule" is the field's name for DDPM's, ends and all.
        let names_ddpm = self.beta_schedule == Some(BetaSchedule::Linear) && !self.gives_an_end();
        match assumption {
            Assumption::Betas => states_betas || names_ddpm,
            Assumption::MissingScheduler => states_betas,
            Assumption::Prediction | Assumption::ProbedPrediction(_) => self.prediction.is_some(),
            _ => false,
        }
    }

    fn change(&self, schedule: &mut ScheduleConfig) -> Result<()> {
        if let Some(curve) = self.beta_schedule {
            schedule.beta_schedule = curve;
            schedule.trained_betas = None;
        }
        require!(
            schedule.blur.is_none() || self.beta_schedule.is_none() && !self.gives_an_end(),
            "blurring diffusion has its own noise levels, so ",
            Assumption::beta_fields(),
            " do not apply"
        );
        let has_ends = schedule.trained_betas.is_none() && schedule.beta_schedule != BetaSchedule::Cosine;
        require!(
            has_ends || !self.gives_an_end(),
            Field::BetaStart,
            " and ",
            Field::BetaEnd,
            " need ",
            Field::BetaSchedule,
            " linear or scaled-linear"
        );
        schedule.beta_start = self.beta_start.unwrap_or(schedule.beta_start);
        schedule.beta_end = self.beta_end.unwrap_or(schedule.beta_end);
        schedule.num_train_timesteps = self.train_timesteps.unwrap_or(schedule.num_train_timesteps);
        schedule.prediction_type = self.prediction.unwrap_or(schedule.prediction_type);
        Ok(())
    }
}
