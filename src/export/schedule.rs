//! What a user changes in a model's schedule.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::scheduler::{self, PipelineClasses, Scheduler};
use crate::bundle::{Assumption, Manifest};
use crate::error::require;
use crate::process::{BetaSchedule, Prediction, ScheduleConfig};

/// Changes to the schedule that a model comes with. A bare ONNX file comes with DDPM's.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(
    feature = "cli",
    command(next_help_heading = "Schedule (a bare .onnx file has DDPM's; these override any model's)")
)]
pub struct ScheduleOptions {
    /// A diffusers scheduler_config.json to take the schedule from
    #[cfg_attr(feature = "cli", arg(long, value_name = "FILE"))]
    pub scheduler_config: Option<PathBuf>,
    /// How the training noise grows
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub beta_schedule: Option<BetaSchedule>,
    /// Beta at the first training step
    #[cfg_attr(feature = "cli", arg(long, value_name = "F"))]
    pub beta_start: Option<f64>,
    /// Beta at the last training step
    #[cfg_attr(feature = "cli", arg(long, value_name = "F"))]
    pub beta_end: Option<f64>,
    /// The number of training steps
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub train_timesteps: Option<usize>,
    /// What the network predicts
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub prediction: Option<Prediction>,
}

impl ScheduleOptions {
    /// Puts these options into a model's settings. Fails if its noise levels are then still unknown.
    pub(crate) fn apply(&self, manifest: &mut Manifest) -> Result<()> {
        if let Some(path) = &self.scheduler_config {
            adopt(manifest, scheduler::read(path, &PipelineClasses::default())?);
        }
        self.change(&mut manifest.schedule)?;
        // Stable Diffusion's pipelines never clip, whatever the scheduler says: latents have no such range.
        manifest.schedule.clip_sample &= manifest.text.is_none();
        let states_betas = match self.beta_schedule {
            Some(BetaSchedule::Cosine) => true,
            Some(_) => self.beta_start.is_some() && self.beta_end.is_some(),
            None => false,
        };
        // "The linear schedule" is the field's name for DDPM's, ends and all.
        let names_ddpm =
            self.beta_schedule == Some(BetaSchedule::Linear) && self.beta_start.or(self.beta_end).is_none();
        manifest.assumed.retain(|assumption| match assumption {
            Assumption::Betas => !(states_betas || names_ddpm),
            Assumption::MissingScheduler => !states_betas,
            Assumption::Prediction => self.prediction.is_none(),
            _ => true,
        });
        ensure!(
            !manifest.assumed.contains(&Assumption::MissingScheduler),
            "{} has no scheduler/scheduler_config.json, so its noise levels are unknown; fetch that file again, name one with --scheduler-config, or give all of --beta-schedule, --beta-start and --beta-end",
            manifest.name
        );
        Ok(())
    }

    fn change(&self, schedule: &mut ScheduleConfig) -> Result<()> {
        if let Some(curve) = self.beta_schedule {
            schedule.beta_schedule = curve;
            schedule.trained_betas = None;
        }
        require!(
            schedule.blur.is_none() || self.beta_schedule.is_none() && self.beta_start.or(self.beta_end).is_none(),
            "blurring diffusion has its own noise levels, so --beta-schedule, --beta-start and --beta-end do not apply"
        );
        let has_ends = schedule.trained_betas.is_none() && schedule.beta_schedule != BetaSchedule::Cosine;
        require!(
            has_ends || self.beta_start.or(self.beta_end).is_none(),
            "--beta-start and --beta-end need --beta-schedule linear or scaled-linear"
        );
        schedule.beta_start = self.beta_start.unwrap_or(schedule.beta_start);
        schedule.beta_end = self.beta_end.unwrap_or(schedule.beta_end);
        schedule.num_train_timesteps = self.train_timesteps.unwrap_or(schedule.num_train_timesteps);
        schedule.prediction_type = self.prediction.unwrap_or(schedule.prediction_type);
        Ok(())
    }
}

/// Gives a model the settings of a scheduler's config.
pub(super) fn adopt(manifest: &mut Manifest, scheduler: Scheduler) {
    manifest.schedule = scheduler.schedule;
    manifest.defaults = scheduler.defaults.or(manifest.defaults.take());
    manifest.assumed.retain(|assumption| !assumption.is_about_schedule());
    follow_pipeline(manifest);
}

/// Stable Diffusion's pipelines replace two of a scheduler's settings.
pub(super) fn follow_pipeline(manifest: &mut Manifest) {
    if manifest.text.is_some() {
        manifest.schedule.steps_offset = 1;
        manifest.schedule.clip_sample = false;
    }
}
