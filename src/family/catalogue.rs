//! Known models: their short names, and the settings that they are meant to run with, which their files do not record.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::bundle::names::CONFIG;
use crate::bundle::{Assumption, BundleWriter, Defaults, Manifest};
use crate::checkpoint::{Checkpoint, Location, PipelineIndex};
use crate::files;
use crate::process::Prediction;

static CATALOGUE: LazyLock<Vec<KnownModel>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../models/catalogue.json")).expect("a test reads the catalogue")
});

/// A model of the catalogue.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct KnownModel {
    /// The short name that loads it.
    pub name: String,
    /// Where it is on the hub.
    pub id: String,
    /// Its settings, where they are not those of its family.
    pub defaults: Option<Defaults>,
    family: String,
    /// The side of its latents, which a single file does not show.
    latent_side: Option<usize>,
    prediction: Option<Prediction>,
    /// Fields of its configs that together no ordinary model has.
    #[serde(default)]
    unet: Map<String, Value>,
    #[serde(default)]
    scheduler: Map<String, Value>,
}

/// The hub id for a short name. Any other name, and a path that exists, stays as it is.
pub fn full_name(name: &Path) -> &Path {
    let known = CATALOGUE.iter().find(|model| name.as_os_str().eq_ignore_ascii_case(&model.name) && !name.exists());
    known.map_or(name, |model| model.id.as_ref())
}

/// Gives a known model its settings. A copy is known by its configs where those are its own, or else by a name.
pub fn apply(
    manifest: &mut Manifest,
    location: &Location,
    checkpoint: &Checkpoint,
    writer: &BundleWriter,
) -> Result<()> {
    let has_settings = |model: &&KnownModel| model.family == manifest.family && model.defaults.is_some();
    let candidates: Vec<&KnownModel> = CATALOGUE.iter().filter(has_settings).collect();
    if candidates.is_empty() {
        return Ok(());
    }
    let clues = Clues::gather(location, checkpoint, writer)?;
    let find = |is_it: fn(&Clues, &KnownModel) -> bool| candidates.iter().copied().find(|model| is_it(&clues, model));
    if let Some(model) = find(Clues::is_original) {
        model.apply(manifest, None);
    } else if let Some(model) = find(Clues::has_configs_of) {
        model.apply(manifest, Some(Assumption::KnownShape(model.id.clone())));
    } else if let Some(model) = find(Clues::has_name_of) {
        model.apply(manifest, Some(Assumption::KnownModel(model.id.clone())));
    }
    Ok(())
}

impl KnownModel {
    /// The whole catalogue.
    pub fn all() -> &'static [Self] {
        &CATALOGUE
    }

    /// The one that a short name or a hub id loads.
    pub fn find(name: impl AsRef<Path>) -> Option<&'static Self> {
        let id = full_name(name.as_ref());
        CATALOGUE.iter().find(|model| id.as_os_str().eq_ignore_ascii_case(&model.id) && !id.exists())
    }

    fn apply(&self, manifest: &mut Manifest, assumption: Option<Assumption>) {
        manifest.defaults.clone_from(&self.defaults);
        let is_single_file = manifest.assumed.iter().any(|assumed| matches!(assumed, Assumption::BaseModel(_)));
        if is_single_file && let Some(side) = self.latent_side {
            manifest.sample_shape[1..].fill(side);
        }
        manifest.assumed.retain(|assumed| !matches!(assumed, Assumption::BaseModel(_)));
        if let Some(prediction) = self.prediction {
            manifest.schedule.prediction_type = prediction;
        }
        manifest.assumed.extend(assumption);
    }
}

/// What tells which model a checkpoint is.
struct Clues {
    hub_id: Option<String>,
    /// All that it is called.
    names: Vec<String>,
    unet: Map<String, Value>,
    scheduler: Map<String, Value>,
}

impl Clues {
    fn gather(location: &Location, checkpoint: &Checkpoint, writer: &BundleWriter) -> Result<Self> {
        let read = |path: Option<PathBuf>| path.map_or(Ok(Map::new()), |path| files::read_json(&path));
        let own_config = Some(writer.folder().join(CONFIG)).filter(|path| path.exists());
        let unet = read(own_config.map_or_else(|| checkpoint.find("unet/config.json"), |path| Ok(Some(path)))?)?;
        let mut names = vec![own_name(location)?];
        // diffusers notes what a pipeline was loaded from, and trainers give a single file a title.
        let index = PipelineIndex::of(checkpoint)?;
        let source = index.setting("_name_or_path").and_then(Value::as_str);
        names.extend(source.map(|source| name_of_path(source.as_ref())));
        names.extend(
            checkpoint.tensor_file().ok().flatten().and_then(|file| file.metadata("modelspec.title")).map(String::from),
        );
        let hub_id = location.hub_repository().map(|repository| match location.hub_file() {
            Some(file) => format!("{repository}/{file}"),
            None => repository.into(),
        });
        Ok(Self { hub_id, names, unet, scheduler: read(checkpoint.find("scheduler/scheduler_config.json")?)? })
    }

    fn is_original(&self, model: &KnownModel) -> bool {
        self.hub_id.as_ref().is_some_and(|id| id.eq_ignore_ascii_case(&model.id))
    }

    fn has_configs_of(&self, model: &KnownModel) -> bool {
        let agrees = |own: &Map<String, Value>, known: &Map<String, Value>| {
            known.iter().all(|(field, value)| own.get(field).unwrap_or(&Value::Null) == value)
        };
        !model.unet.is_empty() && agrees(&self.unet, &model.unet) && agrees(&self.scheduler, &model.scheduler)
    }

    fn has_name_of(&self, model: &KnownModel) -> bool {
        let last_part = model.id.rsplit('/').next().unwrap_or_default();
        let known = letters(last_part.trim_end_matches(".safetensors"));
        self.names.iter().any(|name| starts_a_word(name, &known))
    }
}

/// Whether `known`, which is [`letters`], stands in the name from the start of one of its words on.
fn starts_a_word(name: &str, known: &str) -> bool {
    let after_gaps = name.match_indices(|letter: char| !letter.is_alphanumeric()).map(|(at, _)| at);
    after_gaps.chain([0]).any(|start| letters(&name[start..]).starts_with(known))
}

fn own_name(location: &Location) -> Result<String> {
    Ok(match location {
        Location::Folder(path) => name_of_path(&path.canonicalize()?),
        _ => name_of_path(location.name().as_ref()),
    })
}

/// The hub's cache has a model in `models--owner--name/snapshots/commit`.
fn name_of_path(path: &Path) -> String {
    let is_snapshot = path.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let named = path.ancestors().nth(if is_snapshot { 2 } else { 0 }).and_then(Path::file_name);
    named.unwrap_or_default().to_string_lossy().into()
}

/// A name without its letter case and its punctuation, which people change.
fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_name_counts_only_from_the_start_of_a_word() {
        assert!(starts_a_word("Tiny_SD.v2", "tinysd") && starts_a_word("segmind--tiny-sd", "tinysd"));
        assert!(!starts_a_word("destiny_sd15", "tinysd"));
    }

    #[test]
    fn each_short_name_is_a_hub_id_that_the_manual_lists() {
        let manual = include_str!("../../docs/models.md");
        for model in KnownModel::all() {
            let location = Location::parse(full_name(model.name.to_uppercase().as_ref())).unwrap();
            assert!(model.id.starts_with(location.hub_repository().unwrap()));
            assert!(manual.contains(&format!("| `{}` | `{}` |", model.name, model.id)), "{}", model.name);
        }
    }
}
