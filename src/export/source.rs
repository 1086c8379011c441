//! Whatever a user names as a model, and the bundle that it becomes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::checkpoint::Checkpoint;
use super::{ScheduleOptions, catalogue, convert, import};
use crate::Progress;
use crate::bundle::tables::Tables;
use crate::bundle::{Bundle, BundleWriter, MANIFEST, Manifest, Role, cache, files};

/// A model as the user named it.
pub enum Source {
    Bundle(Box<Bundle>),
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
            Bundle::open(model).map(|bundle| Self::Bundle(bundle.into()))
        } else if model.is_dir() {
            Ok(Self::Diffusers(model.into()))
        } else if model.is_file() && has_extension("onnx") {
            Ok(Self::Onnx(model.into()))
        } else if model.exists() {
            bail!(
                "{} is a single file, and only an .onnx file is a model by itself; pass the folder that holds it and its config.json, or make a folder of a single-file checkpoint with diffusers' from_single_file and save_pretrained",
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
            Self::Diffusers(folder) => Checkpoint::in_folder(folder)?.files(),
        };
        let identity = self.name() + &identity(&files)?;
        cache::bundle_folder(&self.name(), &[&[super::REVISION], identity.as_bytes()])
    }

    /// Whether opening it would download nothing.
    pub fn is_at_hand(&self) -> bool {
        !matches!(self, Self::Hub(_)) || self.bundle_folder().is_ok_and(|folder| folder.exists())
    }

    /// This model's bundle, exported to the cache on first use.
    pub fn bundle(&self, progress: &Progress) -> Result<Bundle> {
        if let Self::Bundle(bundle) = self {
            return Ok(Bundle::clone(bundle));
        }
        let folder = self.bundle_folder()?;
        cache::bundle(&folder, progress, || self.export(&folder, None, progress, |_| Ok(())))
    }

    /// Writes this model as a bundle, with the `options` stored in it. Without them it is for the cache, and each
    /// run applies its own. `complete` can add to it before it takes its name.
    pub fn export(
        &self,
        destination: &Path,
        options: Option<&ScheduleOptions>,
        progress: &Progress,
        complete: impl FnOnce(&Bundle) -> Result<()>,
    ) -> Result<Bundle> {
        files::require_free(destination)?;
        let writer = BundleWriter::new(destination)?;
        let mut manifest = match self {
            Self::Onnx(path) => import::denoiser(path, writer.network(Role::Denoiser)?, progress)?,
            Self::Diffusers(folder) => convert::checkpoint(&Checkpoint::in_folder(folder)?, &writer, progress)?,
            Self::Hub(id) => {
                let cached = self.bundle_folder().and_then(|folder| Bundle::open(&folder));
                match cached.ok().filter(|cached| cached.check_weights().is_ok()) {
                    Some(cached) => copy(&cached, &writer)?,
                    None => convert::checkpoint(&Checkpoint::on_hub(id, progress)?, &writer, progress)?,
                }
            }
            Self::Bundle(bundle) => copy(bundle, &writer)?,
        };
        manifest.name = self.name();
        if manifest.text.is_some() && manifest.defaults.is_none() {
            let path = if let Self::Diffusers(folder) = self { folder.canonicalize()? } else { self.name().into() };
            catalogue::apply(&mut manifest, &path)?;
        }
        if let Some(options) = options {
            options.apply(&mut manifest)?;
            manifest.note_assumptions(progress);
        }
        let staged = writer.describe(manifest).with_context(|| format!("cannot export {}", self.name()))?;
        // What `tune` has learnt about these weights goes with them.
        let origin = if let Self::Bundle(bundle) = self { &**bundle } else { &staged };
        if !cache::holds(destination) {
            Tables::new(origin, origin.manifest().sample_shape, &origin.manifest().schedule)
                .copy_to(staged.folder())?;
        }
        complete(&staged)?;
        writer.finish()
    }
}

/// What changes when one of these files does.
pub(super) fn identity(files: &[PathBuf]) -> Result<String> {
    let describe = |file: &PathBuf| {
        let metadata = file.metadata()?;
        Ok(format!("\0{:?} {} {:?}", file.canonicalize()?, metadata.len(), metadata.modified()?))
    };
    files.iter().map(describe).collect()
}

fn copy(bundle: &Bundle, writer: &BundleWriter) -> Result<Manifest> {
    bundle.check_weights()?;
    writer.copy_rest(bundle).map(|()| bundle.manifest().clone())
}

/// Whether `text` is `owner/name` in the letters that the hub allows.
pub(super) fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}
