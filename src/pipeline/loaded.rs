//! What is known of a model once it is loaded. It never changes, and all its sessions share it.

use std::path::PathBuf;

use anyhow::Result;

use super::model_files::{Base, Change, ModelFiles};
use super::options::LoadOptions;
use super::size::Size;
use super::{adapters, embeddings};
use crate::bundle::tables::Tables;
use crate::bundle::{Assumption, Defaults, Manifest, eviction};
use crate::checkpoint::adapter::AdapterSet;
use crate::checkpoint::embedding::Embedding;
use crate::error::{Field, InvalidRequest, require};
use crate::family::{self, Family};
use crate::process::{Schedule, ScheduleConfig};
use crate::progress::Progress;
use crate::sampler::{Sampler, Variance};

pub struct LoadedModel {
    pub(super) files: ModelFiles,
    /// Those that it was loaded with.
    pub(super) adapters: AdapterSet,
    pub(super) lora_dir: Option<PathBuf>,
    pub(super) embeddings: Vec<Embedding>,
    pub family: &'static dyn Family,
    /// With the user's changes, unlike the manifest's. So are the defaults.
    pub schedule: Schedule,
    defaults: Option<Defaults>,
    /// Whether some of the schedule is a guess.
    pub is_schedule_assumed: bool,
    /// For a request that names no size.
    pub(super) size: Size,
}

/// A schedule from settings that the caller has given.
pub fn requested_schedule(config: ScheduleConfig) -> Result<Schedule> {
    Ok(Schedule::new(config).map_err(|error| InvalidRequest(error.to_string().into()))?)
}

pub fn check_cfg_scale(family: &dyn Family, scale: Option<f64>) -> Result<()> {
    let Some(scale) = scale else { return Ok(()) };
    require!(family.takes_prompt(), Field::CfgScale, " needs a model that takes a prompt, which this one does not");
    require!((0.0..=100.0).contains(&scale), Field::CfgScale, " is {scale}, but must be from 0 to 100");
    Ok(())
}

/// What the options change in a model's files.
pub fn changes(options: &LoadOptions) -> Vec<Change> {
    // A ControlNet must fit the autoencoder, so that comes first.
    let autoencoder = options.vae.clone().map(Change::Autoencoder);
    autoencoder.into_iter().chain(options.control_net.clone().map(Change::ControlNet)).collect()
}

impl LoadedModel {
    pub fn open(base: Base, options: &LoadOptions) -> Result<Self> {
        options.device.check()?;
        eviction::stated_limit()?;
        if let Some(folder) = &options.lora_dir {
            require!(folder.is_dir(), Field::LoraDir, " is ", folder.display(), ", which is not a folder");
        }
        let files = ModelFiles::open(base, changes(options), &options.progress)?;
        let mut settings = files.bundle().manifest().clone();
        settings.check_whole()?;
        options.schedule.apply(&mut settings)?;
        let size = Size::usual(&settings)?.resized(&settings, options.width, options.height)?;
        let family = family::of(&settings)?;
        let schedule = requested_schedule(settings.schedule.clone())?;
        settings.note_assumptions(&options.progress);
        Ok(Self {
            adapters: adapters::open(options, files.bundle())?,
            files,
            lora_dir: options.lora_dir.clone(),
            embeddings: embeddings::open(&options.embeddings, family, &options.progress)?,
            family,
            schedule,
            defaults: settings.defaults,
            is_schedule_assumed: settings.assumed.iter().any(Assumption::is_about_schedule),
            size,
        })
    }

    pub fn has_adapters(&self) -> bool {
        !self.adapters.adapters().is_empty()
    }

    /// The same model as a bundle in the cache that has the adapters in its weights, for training to change further.
    pub fn with_adapters_merged(mut self, progress: &Progress) -> Result<Self> {
        if self.has_adapters() {
            self.files = self.files.with(Change::MergedAdapters(std::mem::take(&mut self.adapters)), progress)?;
        }
        Ok(self)
    }

    /// The model as training starts from it: on this schedule, perhaps with a new head, and with its weights checked.
    pub fn for_training(
        mut self,
        schedule: ScheduleConfig,
        head: Option<Variance>,
        progress: &Progress,
    ) -> Result<Self> {
        if let Some(head) = head {
            self.files = self.files.with(Change::VarianceHead(head), progress)?;
        }
        self.files.read(progress, |bundle| bundle.check_weights())?;
        Ok(Self { schedule: requested_schedule(schedule)?, is_schedule_assumed: false, ..self })
    }

    pub fn manifest(&self) -> &Manifest {
        self.files.bundle().manifest()
    }

    pub fn tables(&self) -> Tables {
        adapters::tables(self.files.bundle(), &self.adapters, self.size.sample_shape, self.schedule.config())
    }

    /// The settings for what a request with this sampler leaves open.
    pub fn defaults(&self, sampler: Sampler) -> Option<Defaults> {
        let is_distilled = self.defaults.as_ref().is_some_and(|defaults| defaults.sampler.is_for_distilled());
        // Such a sampler on another model means that an adapter has distilled it.
        if sampler.is_for_distilled() && !is_distilled {
            Some(Defaults::distilled(sampler))
        } else {
            self.defaults.clone()
        }
    }

    /// The guidance scale in use, if the model takes a prompt. Up to 1 there is no guidance, as in diffusers.
    pub fn cfg_scale(&self, wanted: Option<f64>, sampler: Sampler) -> Result<Option<f64>> {
        if !self.family.takes_prompt() {
            check_cfg_scale(self.family, wanted)?;
            return Ok(None);
        }
        let stated = wanted.or(self.manifest().preset.cfg_scale);
        let scale = stated.unwrap_or_else(|| self.defaults(sampler).unwrap_or_default().cfg_scale);
        check_cfg_scale(self.family, Some(scale))?;
        Ok(Some(scale.max(1.0)))
    }
}
