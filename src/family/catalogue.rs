//! The settings that known models are meant to run with, which their checkpoints do not record.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use crate::bundle::{Assumption, Defaults, Manifest};
use crate::checkpoint::Location;

const CATALOGUE: &str = include_str!("../../models/catalogue.json");

/// Gives a known model its settings. A copy is known by its name, as a clone or in the hub's cache.
pub fn apply(manifest: &mut Manifest, location: &Location) -> Result<()> {
    let known: BTreeMap<String, Defaults> = serde_json::from_str(CATALOGUE)?;
    let path = match location {
        Location::Hub(hub) => hub.repository.as_str().into(),
        Location::File(path) | Location::Folder(path) => path.canonicalize()?,
    };
    // The hub's cache has a model in `models--owner--name/snapshots/commit`.
    let is_snapshot = path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let named = path.ancestors().nth(if is_snapshot { 2 } else { 0 }).and_then(Path::file_name).unwrap_or_default();
    let own_name = named.to_string_lossy().to_lowercase().replace('_', "-");
    let is_like = |id: &str| id.rsplit('/').next().is_some_and(|name| own_name.contains(name));
    if let Some((id, defaults)) = known.into_iter().find(|(id, _)| is_like(id)) {
        manifest.defaults = Some(defaults);
        if path != Path::new(&id) {
            manifest.assumed.push(Assumption::KnownModel(id));
        }
    }
    Ok(())
}
