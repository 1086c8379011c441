//! The user's cache: exported bundles, and what was made from them for this machine.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Bundle;
use super::files::{self, PARTIAL};

pub const LOCK: &str = ".lock";
/// The folder of bundles in the cache.
pub const BUNDLES: &str = "bundles";
/// The folder of notes on where the files that pictures were made from lie.
pub const PATHS: &str = "paths";
/// The folder of the accurate trajectories that `tune` learns from.
pub const TRAJECTORIES: &str = "trajectories";

/// The cache's folder, which may not exist yet.
pub fn folder() -> Result<PathBuf> {
    Ok(dirs::cache_dir().context("there is no cache folder; set XDG_CACHE_HOME or HOME")?.join("fewstep"))
}

pub fn holds(path: &Path) -> bool {
    folder().is_ok_and(|folder| path.starts_with(folder))
}

/// A short name for a file that is determined by `parts`.
pub fn key(parts: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..24].into()
}

/// Where the bundle that is determined by `identity` is cached.
pub fn bundle_folder(name: &str, identity: &[&[u8]]) -> Result<PathBuf> {
    let label: String =
        name.chars().take(48).map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' }).collect();
    Ok(folder()?.join(BUNDLES).join(format!("{label}-{}", key(identity))))
}

/// The bundle in `folder`, which one process makes if it is not there.
pub fn bundle(folder: &Path, make: impl FnOnce() -> Result<Bundle>) -> Result<Bundle> {
    let _lock = (!folder.exists()).then(|| lock(files::parent(folder))).transpose()?;
    if folder.exists() { Bundle::open(folder) } else { make() }
}

/// Makes `folder` and waits to be its only writer until the result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let locked = || -> std::io::Result<File> {
        std::fs::create_dir_all(folder)?;
        let lock = File::create(folder.join(LOCK))?;
        lock.lock()?;
        remove_abandoned(folder).map(|()| lock)
    };
    locked().with_context(|| files::cannot_write(folder))
}

/// Deletes what a killed writer left in a folder whose lock is now held.
pub fn remove_abandoned(folder: &Path) -> std::io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        match entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            true if entry.file_type()?.is_dir() => std::fs::remove_dir_all(entry.path())?,
            true => std::fs::remove_file(entry.path())?,
            false => {}
        }
    }
    Ok(())
}
