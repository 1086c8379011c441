//! Whatever a user names as a model, and the bundle that it becomes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::builder::Builder;
use super::checkpoint::Checkpoint;
use super::config::{self, UNetConfig};
use super::tensors::Tensors;
use super::{import, unet};
use crate::Progress;
use crate::bundle::tables::Tables;
use crate::bundle::{Bundle, BundleWriter, MANIFEST, cache, files};
use crate::error::require;
use crate::process::{BetaSchedule, Prediction, ScheduleConfig};

/// Raise this when the exporter writes something else, so that cached bundles are made again.
const EXPORTER_REVISION: u8 = 1;

/// Changes to the schedule that a model comes with. A bare ONNX file comes with DDPM's.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Schedule (a bare .onnx file has DDPM's; these override any model's)")]
pub struct ScheduleOptions {
    /// A diffusers scheduler_config.json to take the schedule from
    #[arg(long, value_name = "FILE")]
    pub scheduler_config: Option<PathBuf>,
    /// How the training noise grows
    #[arg(long, value_name = "NAME")]
    pub beta_schedule: Option<BetaSchedule>,
    /// Beta at the first training step
    #[arg(long, value_name = "F")]
    pub beta_start: Option<f64>,
    /// Beta at the last training step
    #[arg(long, value_name = "F")]
    pub beta_end: Option<f64>,
    /// The number of training steps
    #[arg(long, value_name = "N")]
    pub train_timesteps: Option<usize>,
    /// What the network predicts
    #[arg(long, value_name = "NAME")]
    pub prediction: Option<Prediction>,
}

impl ScheduleOptions {
    pub(crate) fn apply(&self, own: &ScheduleConfig) -> Result<ScheduleConfig> {
        let mut schedule = self.scheduler_config.as_deref().map_or(Ok(own.clone()), config::read_schedule)?;
        if let Some(curve) = self.beta_schedule {
            (schedule.beta_schedule, schedule.trained_betas) = (curve, None);
        }
        let has_ends = schedule.trained_betas.is_none() && schedule.beta_schedule != BetaSchedule::Cosine;
        require!(
            has_ends || self.beta_start.or(self.beta_end).is_none(),
            "--beta-start and --beta-end need --beta-schedule linear or scaled-linear"
        );
        schedule.beta_start = self.beta_start.unwrap_or(schedule.beta_start);
        schedule.beta_end = self.beta_end.unwrap_or(schedule.beta_end);
        schedule.num_train_timesteps = self.train_timesteps.unwrap_or(schedule.num_train_timesteps);
        schedule.prediction_type = self.prediction.unwrap_or(schedule.prediction_type);
        Ok(schedule)
    }
}

/// A model as the user named it.
pub enum Source {
    Bundle(Bundle),
    Diffusers(PathBuf),
    Onnx(PathBuf),
    Hub(String),
}

impl Source {
    /// A path that exists is local; anything else must have the form of a hub id.
    pub fn find(model: &Path) -> Result<Self> {
        let has_extension =
            |wanted: &str| model.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
        if model.join(MANIFEST).is_file() {
            Bundle::open(model).map(Self::Bundle)
        } else if model.is_dir() {
            Ok(Self::Diffusers(model.into()))
        } else if model.is_file() && has_extension("onnx") {
            Ok(Self::Onnx(model.into()))
        } else if model.exists() {
            bail!(
                "{} is a single file, and only an .onnx file is a model by itself; pass the folder that holds it and its config.json",
                model.display()
            )
        } else if let Some(id) = model.to_str().filter(|id| is_hub_id(id) && !has_extension("onnx")) {
            Ok(Self::Hub(id.into()))
        } else {
            bail!(
                "{} does not exist; a model is a folder, an .onnx file or a hub id such as google/ddpm-cifar10-32",
                model.display()
            )
        }
    }

    /// What a bundle calls its model. It goes into pictures, so it is never a whole path.
    fn name(&self) -> String {
        match self {
            Self::Bundle(bundle) => bundle.manifest().name.clone(),
            Self::Hub(id) => id.clone(),
            Self::Diffusers(path) | Self::Onnx(path) => {
                let path =
                    if path.file_name().is_some() { path.clone() } else { path.canonicalize().unwrap_or_default() };
                path.file_name().unwrap_or("model".as_ref()).to_string_lossy().into()
            }
        }
    }

    /// Where this model's bundle is, or will be once it is exported to the cache.
    pub fn bundle_folder(&self) -> Result<PathBuf> {
        let files: Vec<PathBuf> = match self {
            Self::Bundle(bundle) => return Ok(bundle.folder().into()),
            Self::Hub(_) => Vec::new(),
            Self::Onnx(path) => import::data_files(path).chain([path.clone()]).collect(),
            Self::Diffusers(folder) => {
                let Checkpoint { config, weights, schedule } = Checkpoint::in_folder(folder)?;
                [config, weights].into_iter().chain(schedule).collect()
            }
        };
        let mut identity = self.name();
        for file in files {
            let metadata = file.metadata()?;
            identity += &format!("\0{:?} {} {:?}", file.canonicalize()?, metadata.len(), metadata.modified()?);
        }
        let key = cache::key(&[&[EXPORTER_REVISION], identity.as_bytes()]);
        let label: String = self
            .name()
            .chars()
            .take(48)
            .map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' })
            .collect();
        Ok(cache::folder()?.join(cache::BUNDLES).join(format!("{label}-{key}")))
    }

    /// This model's bundle, exported to the cache on first use.
    pub fn bundle(&self, progress: &Progress) -> Result<Bundle> {
        let folder = self.bundle_folder()?;
        if !folder.exists() {
            let _lock = cache::lock(files::parent(&folder))?;
            if !folder.exists() {
                return self.export(&folder, &ScheduleOptions::default(), progress, |_| Ok(()));
            }
        }
        Bundle::open(&folder)
    }

    /// Writes this model as a bundle. `complete` can add to it before it takes its name.
    pub fn export(
        &self,
        destination: &Path,
        options: &ScheduleOptions,
        progress: &Progress,
        complete: impl FnOnce(&Bundle) -> Result<()>,
    ) -> Result<Bundle> {
        let is_free = destination.read_dir().map_or(!destination.exists(), |mut entries| entries.next().is_none());
        require!(is_free, "{} already exists; choose another --output, or delete it first", destination.display());
        let mut writer = BundleWriter::new(destination)?;
        let (model, sample_shape, size_multiple, schedule) = match self {
            Self::Onnx(path) => {
                let (model, sample_shape) = import::import(path, &mut writer, progress)?;
                (model, sample_shape, None, ScheduleConfig::default())
            }
            Self::Diffusers(folder) => convert(&Checkpoint::in_folder(folder)?, &mut writer, progress)?,
            Self::Hub(id) => match self.bundle_folder().and_then(|folder| Bundle::open(&folder)) {
                Ok(cached) => copy(&cached, &mut writer)?,
                Err(_) => convert(&Checkpoint::on_hub(id, progress)?, &mut writer, progress)?,
            },
            Self::Bundle(bundle) => copy(bundle, &mut writer)?,
        };
        let staged = writer.describe(&model, &self.name(), sample_shape, size_multiple, options.apply(&schedule)?);
        let staged = staged.with_context(|| format!("cannot export {}", self.name()))?;
        // What `tune` has learnt about these weights goes with them.
        let origin = if let Self::Bundle(bundle) = self { bundle } else { &staged };
        if !cache::holds(destination) {
            Tables::new(origin, sample_shape, &schedule).copy_to(staged.folder())?;
        }
        complete(&staged)?;
        writer.finish()
    }
}

/// A graph, its images' shape, what their sides must be a multiple of, and its schedule.
type Exported = (tract_onnx::pb::ModelProto, [usize; 3], Option<usize>, ScheduleConfig);

fn convert(checkpoint: &Checkpoint, writer: &mut BundleWriter, progress: &Progress) -> Result<Exported> {
    let config = UNetConfig::read(&checkpoint.config)?;
    let schedule = checkpoint.schedule.as_deref().map(config::read_schedule).transpose()?;
    let bytes = files::map(&checkpoint.weights)?;
    let model = unet::build(Builder::new(Tensors::new(&checkpoint.weights, &bytes)?, writer, progress), &config)?;
    if schedule.is_none() {
        progress.note(
            "the model has no scheduler_config.json, so it gets DDPM's schedule; the schedule options change that",
        );
    }
    Ok((model, config.sample_shape(), Some(config.size_multiple()), schedule.unwrap_or_default()))
}

fn copy(bundle: &Bundle, writer: &mut BundleWriter) -> Result<Exported> {
    bundle.verify()?;
    let (mut model, weights, manifest) = (bundle.graph()?, bundle.weights()?, bundle.manifest());
    for tensor in model.graph.iter_mut().flat_map(|graph| &mut graph.initializer) {
        if crate::bundle::onnx::is_external(tensor) {
            *tensor = writer.add(&tensor.name, &crate::bundle::onnx::shape(tensor)?.0, weights.values(tensor)?)?;
        }
    }
    Ok((model, manifest.sample_shape, manifest.size_multiple, manifest.schedule.clone()))
}

/// Whether `text` is `owner/name` in the letters that the hub allows.
fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}
