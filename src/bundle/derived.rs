//! Files that are made from a component's weights for one machine: packs, programs and engines. They lie in its bundle or
//! in the cache, under names that start with a tag of those weights.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;

use super::cache;
use super::component::Component;
use super::names::PACKED;
use crate::files::{self, MappedFile};

/// The hexadecimal digits of a tag.
const TAG_LEN: usize = 16;

/// What the names of these files, and of tables, start with. The cache tells whose they are by it.
pub fn tag(weights_hash: &str) -> String {
    weights_hash.chars().filter(char::is_ascii_hexdigit).take(TAG_LEN).collect()
}

pub fn name(component: &Component, rest: &str) -> String {
    format!("{}-{rest}", tag(&component.info.weights_hash))
}

/// The first file of this name that `accept` takes. A damaged or outdated one is passed over.
pub fn find<T>(component: &Component, name: &str, accept: impl Fn(MappedFile) -> Option<T>) -> Option<T> {
    let in_cache = || {
        let path = cache::folder().ok()?.join(PACKED).join(name);
        let file = files::open(&path).ok()?;
        // The mapping holds the lock for as long as it lasts.
        cache::mark_in_use(&file);
        accept(MappedFile::new(&file, &path).ok()?)
    };
    files::map(&component.folder.join(PACKED).join(name)).ok().and_then(&accept).or_else(in_cache)
}

/// The cache's folder for such files, while this process is its only writer.
pub struct CacheFolder {
    pub path: PathBuf,
    _lock: File,
}

impl CacheFolder {
    /// Also notes whose files are about to be written.
    pub fn lock(component: &Component) -> Result<Self> {
        let path = cache::folder()?.join(PACKED);
        let lock = cache::lock(&path)?;
        cache::remember_owner(&tag(&component.info.weights_hash), &component.owner());
        Ok(Self { path, _lock: lock })
    }
}
