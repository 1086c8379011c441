//! The cache by model, as a user sees and cleans it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::bundle::eviction;
use crate::bundle::inventory::{self, Item, Kind, Source};
use crate::checkpoint::Location;
use crate::error::require;
use crate::family;

/// What the cache holds. The hub's own cache is no part of it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Listing {
    /// The most recently used is first.
    pub models: Vec<CachedModel>,
    /// Those of all the models.
    pub bytes: u64,
    /// The bytes past which the least recently used files are evicted.
    pub limit: u64,
}

/// One model's share of the cache. A file that several need counts for the one that was used last.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CachedModel {
    /// Its hub id or its path, or only the name of its file once its graphs have gone.
    pub name: String,
    /// Those of its graphs, packs and tables.
    pub bytes: u64,
    /// The number of tables that have been tuned for it.
    pub tables: usize,
    /// When it was last used, in seconds since 1970.
    pub last_used: u64,
    /// Whether a running program has it loaded.
    pub is_in_use: bool,
    /// Whether its checkpoint is not where it was, so that it could not be made again.
    pub is_source_missing: bool,
}

/// What [`clean`] has done.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Cleaned {
    /// The bytes that it has removed.
    pub freed: u64,
    /// The bytes that it would have removed, had they not been in use.
    pub in_use: u64,
}

/// Lists the cache.
pub fn list() -> Result<Listing> {
    let items = inventory::take()?;
    let mut by_name: BTreeMap<&str, CachedModel> = BTreeMap::new();
    for item in &items {
        let name = &item.owners[0];
        let model = by_name.entry(name).or_insert_with(|| CachedModel { name: name.clone(), ..Default::default() });
        model.bytes += item.bytes;
        model.tables += usize::from(item.kind == Kind::Table && item.path.extension().is_some());
        let last_used = item.last_used.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        model.last_used = model.last_used.max(last_used.as_secs());
        model.is_in_use |= item.is_in_use;
        model.is_source_missing |= item.kind == Kind::Bundle && item.source == Source::Missing;
    }
    let mut models: Vec<CachedModel> = by_name.into_values().collect();
    models.sort_by_key(|model| std::cmp::Reverse(model.last_used));
    Ok(Listing { models, bytes: eviction::total_bytes(&items), limit: eviction::limit(&items)? })
}

/// Removes the files of these models, or with none all that can be made again. Tuned tables go only `with_tables`, and
/// what is in use stays.
pub fn clean(models: &[impl AsRef<Path>], with_tables: bool) -> Result<Cleaned> {
    let items = inventory::take()?;
    let names: Vec<String> = models.iter().map(|model| listed_name(model.as_ref(), &items)).collect::<Result<_>>()?;
    let is_chosen = |item: &&Item| match item.kind {
        Kind::Table if !with_tables => false,
        _ if names.is_empty() => item.source != Source::Missing,
        _ => item.owners.iter().all(|owner| names.contains(owner)),
    };
    let mut cleaned = Cleaned::default();
    for item in items.iter().filter(is_chosen) {
        if item.is_in_use {
            cleaned.in_use += item.bytes;
        } else {
            item.remove().with_context(|| format!("cannot remove {}", item.path.display()))?;
            cleaned.freed += item.bytes;
        }
    }
    Ok(cleaned)
}

/// A model may be named as it is listed, or as it is loaded.
fn listed_name(model: &Path, items: &[Item]) -> Result<String> {
    let on_hub = Location::parse(family::full_name(model)).ok().filter(|location| location.hub_repository().is_some());
    // Only a path that exists has a canonical form.
    let paths = [Ok(model.into()), model.canonicalize(), std::path::absolute(model)].into_iter().flatten();
    let mut spellings = paths.map(|path| path.to_string_lossy().into()).chain(on_hub.map(|location| location.name()));
    let name = spellings.find(|name| items.iter().any(|item| item.owners.contains(name)));
    require!(name.is_some(), "the cache has nothing of ", model.display(), "; name a model as the cache lists it");
    Ok(name.unwrap_or_default())
}
