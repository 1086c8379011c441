//! What `tune` has learnt about a model: small JSON files, each tied to the weights, the image
//! shape and the schedule that it was learnt for.
//!
//! A table for an adapted denoiser is stored under the model's own weights, with the adapters' key in its name. Before
//! 0.6.0 an adapter was merged into a copy of the model, and its tables were stored under the hash of that copy.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::opened::Bundle;
use super::{cache, derived};
use crate::files::{self, checksum};
use crate::process::ScheduleConfig;

/// The folder of tables, in a bundle and in the cache.
pub const TABLES: &str = "tables";

/// The most evaluations that a solver is fitted for.
pub const MOST_FITTED_STEPS: usize = 32;

const FORMAT_VERSION: u64 = 1;

/// The tables in `models/`.
macro_rules! shipped {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../models/ddpm-cifar10-32/", $name, ".json")))),*]
    };
}
const SHIPPED: &[(&str, &str)] =
    shipped!("solver-3" "solver-4" "solver-5" "solver-6" "solver-8" "solver-10" "solver-15" "solver-20" "variance");

/// Guidance changes a model's trajectories, so a table serves one scale.
fn guided(name: &str, cfg_scale: Option<f64>) -> String {
    cfg_scale.map_or(name.into(), |scale| format!("cfg{scale}-{name}"))
}

pub fn solver_name(steps: usize, cfg_scale: Option<f64>) -> String {
    guided(&format!("solver-{steps}"), cfg_scale)
}

pub fn variance_name(cfg_scale: Option<f64>) -> String {
    guided("variance", cfg_scale)
}

/// What a table is valid for: all that its numbers depend on.
#[derive(Clone, Serialize, Deserialize)]
struct Validity {
    weights_hash: String,
    sample_shape: [usize; 3],
    schedule: ScheduleConfig,
}

impl Validity {
    fn matches(&self, other: &Self) -> bool {
        self.weights_hash == other.weights_hash
            && self.sample_shape == other.sample_shape
            && self.schedule.process() == other.schedule.process()
    }
}

#[derive(Serialize, Deserialize)]
struct TableFile<T> {
    format_version: u64,
    #[serde(flatten)]
    validity: Validity,
    /// Whether it is from 0.6.0 or later, and so would have any adapters in its name.
    #[serde(default)]
    names_adapters: bool,
    table: T,
}

/// The tables of one model at one size.
#[derive(Clone)]
pub struct Tables {
    validity: Validity,
    /// Where they are looked for. New ones go to the first.
    folders: Vec<PathBuf>,
    /// What the name of each starts with. It is empty without adapters.
    adapters_tag: String,
    /// Those from before 0.6.0 for the same adapters.
    earlier: Option<Box<Tables>>,
}

impl Tables {
    pub fn new(bundle: &Bundle, sample_shape: [usize; 3], schedule: &ScheduleConfig) -> Self {
        // A bundle in the cache is replaced when the exporter changes, so it is no place for them.
        let own = Some(bundle.folder().to_owned()).filter(|folder| !cache::holds(folder));
        Self {
            validity: Validity {
                weights_hash: bundle.manifest().weights_hash.clone(),
                sample_shape,
                schedule: schedule.clone(),
            },
            folders: own.into_iter().chain(cache::folder()).map(|folder| folder.join(TABLES)).collect(),
            adapters_tag: String::new(),
            earlier: None,
        }
    }

    /// The tables for the same weights under the adapters with this key. `merged_hash` gives the hash of the adapted
    /// weights. That takes seconds, so it is called only if an earlier release has left a table that may be for them.
    pub fn for_adapters(self, key: &str, merged_hash: impl FnOnce() -> Option<String>) -> Self {
        let weights_hash = self.has_earlier_for_other_weights().then(|| self.remembered(key, merged_hash)).flatten();
        let earlier = weights_hash.map(|weights_hash| {
            Box::new(Self { validity: Validity { weights_hash, ..self.validity.clone() }, ..self.clone() })
        });
        Self { adapters_tag: format!("adapters{key}-"), earlier, ..self }
    }

    fn has_earlier_for_other_weights(&self) -> bool {
        let is_candidate = |stored: TableFile<IgnoredAny>| {
            let for_these_weights = Validity { weights_hash: self.validity.weights_hash.clone(), ..stored.validity };
            !stored.names_adapters && self.validity.matches(&for_these_weights)
        };
        let size = format!("-{}", self.size_tag());
        let is_for_others = |name: &str| name.contains(&size) && !name.starts_with(&self.prefix());
        let paths = self.files_where(is_for_others);
        paths.iter().any(|path| files::read_json(path).and_then(files::parse).is_ok_and(is_candidate))
    }

    /// The hash of the weights under the adapters with this key. The cache keeps it, so it is computed only once.
    fn remembered(&self, key: &str, merged_hash: impl FnOnce() -> Option<String>) -> Option<String> {
        let note = cache::folder().ok()?.join(TABLES).join(format!("merged-{}{key}", self.prefix()));
        if let Some(hash) = std::fs::read_to_string(&note).ok().filter(|text| blake3::Hash::from_hex(text).is_ok()) {
            return Some(hash);
        }
        let hash = merged_hash()?;
        // Without the note, the next run only takes longer.
        let _ = files::write_bytes(&note, &hash);
        Some(hash)
    }

    fn prefix(&self) -> String {
        format!("{}-", derived::tag(&self.validity.weights_hash))
    }

    fn size_tag(&self) -> String {
        let [_, height, width] = self.validity.sample_shape;
        format!("{width}x{height}-")
    }

    /// The start of the names of the tables for these weights at this size. A key of the schedule follows.
    fn sized_prefix(&self) -> String {
        self.prefix() + &self.size_tag()
    }

    fn file_name(&self, name: &str) -> Result<String> {
        let schedule = cache::key(&[&serde_json::to_vec(&self.validity.schedule)?]);
        Ok(format!("{}{}-{}{name}.json", self.sized_prefix(), &schedule[..6], self.adapters_tag))
    }

    /// The name of the table in a file, if that is for these weights and adapters at this size.
    fn name_of<'a>(&self, path: &'a Path) -> Option<&'a str> {
        let (_, name) = path.file_name()?.to_str()?.strip_prefix(&self.sized_prefix())?.split_once('-')?;
        name.strip_prefix(&self.adapters_tag)?.strip_suffix(".json")
    }

    /// The user's own table of this name, as `check` takes it. Its file's key need not be this schedule's, since
    /// that also covers conventions which no table depends on.
    fn find_own<T: DeserializeOwned, U>(&self, name: &str, check: &dyn Fn(T) -> Result<U>) -> Result<Option<U>> {
        let newest = self.file_name(name)?;
        let mut paths: Vec<PathBuf> =
            self.files().into_iter().filter(|path| self.name_of(path) == Some(name)).collect();
        paths.sort_by_key(|path| path.ends_with(&newest));
        for path in paths.iter().rev() {
            let fields = files::read_versioned(path, FORMAT_VERSION)?;
            let intact = checksum::verify(&fields);
            let table = files::parse(fields).and_then(|stored: TableFile<T>| {
                let table = self.validity.matches(&stored.validity).then(|| check(stored.table)).transpose()?;
                intact.map(|()| table)
            });
            let invalid =
                || format!("{} is not a valid table; delete it, and run `fewstep tune` again", path.display());
            if let Some(table) = table.with_context(invalid)? {
                return Ok(Some(table));
            }
        }
        self.earlier.as_ref().map_or(Ok(None), |earlier| earlier.find_own(name, check))
    }

    /// The table of this name, as `check` takes it: the user's own, or else the one that is shipped.
    pub fn find<T: DeserializeOwned, U>(&self, name: &str, check: impl Fn(T) -> Result<U>) -> Result<Option<U>> {
        if let Some(table) = self.find_own(name, &check)? {
            return Ok(Some(table));
        }
        let shipped = SHIPPED.iter().find(|(shipped, _)| *shipped == name);
        let Some((_, text)) = shipped.filter(|_| self.adapters_tag.is_empty()) else { return Ok(None) };
        let stored: TableFile<T> = serde_json::from_str(text)?;
        self.validity.matches(&stored.validity).then(|| check(stored.table)).transpose()
    }

    /// Of the step counts that the user has tuned a solver for, the nearest to `usual`, and of two the higher.
    pub fn tuned_steps(&self, usual: usize, cfg_scale: Option<f64>) -> Result<Option<usize>> {
        let stem = guided("solver-", cfg_scale);
        let mut counts: Vec<usize> = Vec::new();
        for tables in [self].into_iter().chain(self.earlier.as_deref()) {
            let count = |path: &PathBuf| tables.name_of(path)?.strip_prefix(&stem)?.parse::<usize>().ok();
            counts.extend(tables.files().iter().filter_map(count));
        }
        counts.sort_by_key(|&steps| (steps.abs_diff(usual), std::cmp::Reverse(steps)));
        let valid = |steps| self.find_own(&solver_name(steps, cfg_scale), &|_: IgnoredAny| Ok(steps)).transpose();
        counts.into_iter().find_map(valid).transpose()
    }

    /// The step counts that have a solver, the user's own or a shipped one.
    pub fn fitted_steps(&self, cfg_scale: Option<f64>) -> Result<Vec<usize>> {
        let find = |steps| self.find(&solver_name(steps, cfg_scale), |_: IgnoredAny| Ok(steps)).transpose();
        (1..=MOST_FITTED_STEPS).filter_map(find).collect()
    }

    /// The folder for new tables, once it is known to be writable.
    pub fn writable_folder(&self) -> Result<&Path> {
        let folder = self.folders.first().context("there is no folder for tables")?;
        std::fs::create_dir_all(folder)
            .and_then(|()| files::partial_file(folder))
            .with_context(|| files::cannot_write(folder))?;
        Ok(folder)
    }

    pub fn store(&self, name: &str, table: &impl Serialize) -> Result<PathBuf> {
        let path = self.writable_folder()?.join(self.file_name(name)?);
        let stored =
            TableFile { format_version: FORMAT_VERSION, validity: self.validity.clone(), names_adapters: true, table };
        let text = serde_json::to_string(&checksum::seal(stored)?)?;
        files::write_bytes(&path, text + "\n")?;
        Ok(path)
    }

    /// The user's tables for these weights, at any size and with any adapters, the preferred ones last.
    pub fn files(&self) -> Vec<PathBuf> {
        self.files_where(|name| name.starts_with(&self.prefix()))
    }

    fn files_where(&self, has_name: impl Fn(&str) -> bool) -> Vec<PathBuf> {
        let entries = self.folders.iter().rev().flat_map(|folder| folder.read_dir().into_iter().flatten().flatten());
        entries.filter(|entry| has_name(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect()
    }

    /// Copies the user's tables for these weights into the bundle in `folder`.
    pub fn copy_to(&self, folder: &Path) -> Result<()> {
        for path in self.files() {
            let copy = folder.join(TABLES).join(path.file_name().unwrap_or_default());
            std::fs::create_dir_all(files::parent(&copy)).with_context(|| files::cannot_write(&copy))?;
            files::write_bytes(&copy, &*files::map(&path)?)?;
        }
        Ok(())
    }
}
