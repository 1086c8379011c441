//! Finding the files of a diffusers checkpoint, in a folder or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::config::{self, UNetConfig};
use crate::Progress;

const WEIGHT_FILES: [&str; 3] = [
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.fp16.safetensors",
    "diffusion_pytorch_model.bf16.safetensors",
];

pub struct Checkpoint {
    pub config: PathBuf,
    pub weights: PathBuf,
    pub schedule: Option<PathBuf>,
}

impl Checkpoint {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let find = |file: &str| Ok(Some(folder.join(file)).filter(|path| path.is_file()));
        let mut checkpoint = Self::locate(&folder.display().to_string(), &find)?;
        // Someone who names a pipeline's `unet` folder still means that pipeline's schedule.
        if checkpoint.schedule.is_none() && folder.join("../model_index.json").is_file() {
            config::check_pipeline(&folder.join("../model_index.json"))?;
            checkpoint.schedule = find("../scheduler/scheduler_config.json")?;
        }
        Ok(checkpoint)
    }

    #[cfg(feature = "download")]
    pub fn on_hub(id: &str, progress: &Progress) -> Result<Self> {
        let repository = crate::bundle::hub::Repository::new(id, progress)?;
        match Self::locate(id, &|file| Ok(repository.cached(file))) {
            // Without its schedule, the cache may hold only a part of the model.
            Ok(checkpoint) if checkpoint.schedule.is_some() => Ok(checkpoint),
            _ => Self::locate(id, &|file| repository.download(file)),
        }
    }

    #[cfg(not(feature = "download"))]
    pub fn on_hub(id: &str, _progress: &Progress) -> Result<Self> {
        bail!(
            "{id} is not a file or folder here, and this fewstep was built without the `download` feature; export the model elsewhere and pass its folder to --model"
        )
    }

    /// Checks each small file before it asks for the next, so a refusal costs no large download.
    fn locate(name: &str, find: &dyn Fn(&str) -> Result<Option<PathBuf>>) -> Result<Self> {
        let first_of = |files: &[&str]| files.iter().find_map(|file| find(file).transpose()).transpose();
        if let Some(index) = find("model_index.json")? {
            config::check_pipeline(&index)?;
        }
        let (prefix, config) = match find("unet/config.json")? {
            Some(config) => ("unet/", Some(config)),
            None => ("", find("config.json")?),
        };
        let Some(config) = config else {
            bail!(
                "{name} has no fewstep.json, config.json or unet/config.json, so it is not a bundle or a diffusers model; check the name"
            )
        };
        UNetConfig::read(&config)?;
        let schedule = first_of(&["scheduler/scheduler_config.json", "scheduler_config.json"])?;
        schedule.as_deref().map(config::read_schedule).transpose()?;
        let candidates = WEIGHT_FILES.map(|file| format!("{prefix}{file}"));
        let Some(weights) = first_of(&candidates.each_ref().map(String::as_str))? else {
            bail!(
                "{name} has no {}; a pickled .bin is never loaded, so convert one with `python tools/export.py {name} -o FOLDER`",
                candidates[0]
            )
        };
        Ok(Self { config, weights, schedule })
    }
}
