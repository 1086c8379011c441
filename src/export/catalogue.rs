//! The settings that known models are meant to run with, which their checkpoints do not record.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::bundle::{Assumption, Defaults, Manifest};

const CATALOGUE: &str = include_str!("../../models/catalogue.json");

/// Gives a model that takes a prompt its settings. `model` is a hub id or a folder. A copy is known by its name, as a
/// clone or in the hub's cache.
pub fn apply(manifest: &mut Manifest, model: &Path) -> Result<()> {
    let known: BTreeMap<String, Defaults> = serde_json::from_str(CATALOGUE)?;
    let is_cached = model.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let folder = model.ancestors().nth(if is_cached { 2 } else { 0 }).and_then(Path::file_name).unwrap_or_default();
    let folder = folder.to_string_lossy().to_lowercase().replace('_', "-");
    let found = known.into_iter().find(|(id, _)| id.rsplit('/').next().is_some_and(|name| folder.contains(name)));
    let Some((id, defaults)) = found else {
        manifest.defaults = Some(Defaults::default());
        return Ok(());
    };
    manifest.defaults = Some(defaults);
    if model != Path::new(&id) {
        manifest.assumed.push(Assumption::KnownModel(id));
    }
    Ok(())
}
