//! The user's cache: exported bundles, and what was made from them for this machine.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Bundle;
use super::files::{self, PARTIAL};
use crate::Progress;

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

/// The bundle in `folder`, which one process makes if it is not there or cannot be opened.
pub fn bundle(folder: &Path, progress: &Progress, make: impl FnOnce() -> Result<Bundle>) -> Result<Bundle> {
    if let Ok(bundle) = Bundle::open(folder) {
        return Ok(bundle.into_cached());
    }
    let _lock = lock(files::parent(folder))?;
    // Another process may have made it while this one waited.
    match folder.exists().then(|| Bundle::open(folder)) {
        Some(Ok(bundle)) => return Ok(bundle.into_cached()),
        Some(Err(error)) if is_refusal(&error) => return Err(error),
        Some(Err(_)) => discard(folder, progress)?,
        None => {}
    }
    make().map(Bundle::into_cached)
}

/// Whether the system would not read a file, which says nothing about what it holds.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() != std::io::ErrorKind::NotFound)
}

/// The context of an error in reading a file of the cached bundle in `folder`.
#[derive(Debug)]
pub struct Damaged {
    pub folder: PathBuf,
    pub message: String,
}

impl std::fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Runs `work`, and again after deleting each cached bundle that it finds [`Damaged`]. Weights are checked only
/// when they are read, and a bundle with an adapter and another autoencoder is the last of a chain of three.
pub fn repairing<T>(progress: &Progress, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    const MOST_REPAIRS: usize = 3;
    for _ in 0..MOST_REPAIRS {
        let error = match work() {
            Ok(result) => return Ok(result),
            Err(error) => error,
        };
        let Some(Damaged { folder, .. }) = error.downcast_ref().filter(|_| !is_refusal(&error)) else {
            return Err(error);
        };
        let _lock = lock(files::parent(folder))?;
        discard(folder, progress)?;
    }
    work()
}

/// Takes a bundle away in one step. The lock of the folder above it must be held.
fn discard(folder: &Path, progress: &Progress) -> Result<()> {
    progress.note(&format!("{} is damaged, so it is made again", folder.display()));
    let aside = folder.with_file_name(format!("{PARTIAL}damaged"));
    if !folder.exists() {
        return Ok(());
    }
    std::fs::rename(folder, &aside)
        .and_then(|()| std::fs::remove_dir_all(&aside))
        .with_context(|| files::cannot_write(folder))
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
