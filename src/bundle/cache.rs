//! The user's cache: exported bundles, and what was made from them for this machine.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::files::{self, PARTIAL};

/// The folder of bundles in the cache.
pub const BUNDLES: &str = "bundles";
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

/// Makes `folder` and waits to be its only writer until the result is dropped. What a killed
/// writer left behind is then known to be abandoned, and is deleted.
pub fn lock(folder: &Path) -> Result<File> {
    let locked = || -> std::io::Result<File> {
        std::fs::create_dir_all(folder)?;
        let lock = File::create(folder.join(".lock"))?;
        lock.lock()?;
        for entry in folder.read_dir()? {
            let entry = entry?;
            match entry.file_name().to_string_lossy().starts_with(PARTIAL) {
                true if entry.file_type()?.is_dir() => std::fs::remove_dir_all(entry.path())?,
                true => std::fs::remove_file(entry.path())?,
                false => {}
            }
        }
        Ok(lock)
    };
    locked().with_context(|| files::cannot_write(folder))
}
