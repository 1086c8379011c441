//! What can be said of a model and of the caches without downloading or exporting anything.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::model_source::ModelSource;
use crate::bundle::names::PACKED;
use crate::bundle::tables::{TABLES, Tables};
use crate::bundle::{Bundle, Manifest, cache};
use crate::family::{self, Fact};

/// What [`inspect`] finds.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelInfo {
    /// Whether the model's name is a hub id.
    pub is_on_hub: bool,
    /// Its bundle's folder. This and all below are absent or empty until it has been exported.
    pub folder: Option<PathBuf>,
    /// What its bundle says about it.
    pub manifest: Option<Manifest>,
    /// What its family says about it.
    pub facts: Vec<Fact>,
    /// The step counts that have a fitted solver, at its own size and guidance.
    pub fitted_steps: Vec<usize>,
}

/// Describes anything that [`Model::load`](crate::Model::load) takes.
pub fn inspect(model: impl AsRef<Path>) -> Result<ModelInfo> {
    let source = ModelSource::find(model.as_ref())?;
    let is_on_hub = source.is_on_hub();
    // A machine with no home folder has no cache to look in.
    let folder = if is_on_hub { source.bundle_folder().ok() } else { Some(source.bundle_folder()?) };
    let Some(folder) = folder.filter(|folder| folder.exists()) else {
        return Ok(ModelInfo { is_on_hub, ..Default::default() });
    };
    let bundle = Bundle::open(&folder)?;
    let manifest = bundle.manifest();
    let family = family::of(manifest)?;
    let cfg_scale = manifest.defaults.as_ref().filter(|_| family.takes_prompt()).map(|defaults| defaults.cfg_scale);
    Ok(ModelInfo {
        is_on_hub,
        folder: Some(folder),
        facts: family.facts(manifest),
        fitted_steps: Tables::new(&bundle, manifest.sample_shape, &manifest.schedule).fitted_steps(cfg_scale)?,
        manifest: Some(manifest.clone()),
    })
}

/// The folders of fewstep's cache, and then the hub's. They need not exist.
pub fn cache_folders() -> Vec<PathBuf> {
    let parts = [cache::BUNDLES, PACKED, cache::TRAJECTORIES, TABLES];
    let folders = cache::folder().into_iter().flat_map(|folder| parts.map(|part| folder.join(part)));
    #[cfg(feature = "download")]
    let folders = folders.chain(crate::bundle::hub::cache_folder());
    folders.collect()
}
