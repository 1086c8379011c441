//! The user's cache: its folders, its keys and its locks.

use std::fmt;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::files::{self, PARTIAL};

pub const LOCK: &str = ".lock";
/// The folder of bundles in the cache.
pub const BUNDLES: &str = "bundles";
/// The folder of notes on where the files that pictures were made from lie.
const PATHS: &str = "paths";
/// The folder of notes on which model has the weights with a tag.
const OWNERS: &str = "owners";
/// The folder of the accurate trajectories that `tune` learns from.
pub const TRAJECTORIES: &str = "trajectories";

/// The cache's folder, which may not exist yet.
pub fn folder() -> Result<PathBuf> {
    Ok(dirs::cache_dir().context("there is no cache folder; set XDG_CACHE_HOME or HOME")?.join("fewstep"))
}

pub fn holds(path: &Path) -> bool {
    let compare = || anyhow::Ok(path.canonicalize()?.starts_with(folder()?.canonicalize()?));
    compare().unwrap_or(false)
}

/// A short name, in hexadecimal digits, that is determined by `parts`.
pub fn key(parts: &[&[u8]]) -> String {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().to_hex()[..24].into()
}

/// [`key`] of `parts` and then a file's contents.
pub fn file_key(parts: &[&[u8]], file: &Path) -> Result<String> {
    let contents = files::map(file)?;
    Ok(key(&[parts, &[&contents]].concat()))
}

/// The context of an error in reading a file of the cached bundle in `folder`.
#[derive(Debug)]
pub struct Damaged {
    pub folder: PathBuf,
    pub message: String,
}

impl fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

/// Makes `folder` and waits to be its only writer until the result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let locked = || -> io::Result<File> {
        std::fs::create_dir_all(folder)?;
        let lock = File::create(folder.join(LOCK))?;
        lock.lock()?;
        remove_abandoned(folder)?;
        Ok(lock)
    };
    locked().with_context(|| files::cannot_write(folder))
}

/// Deletes what a killed writer left in a folder whose lock is now held.
pub fn remove_abandoned(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with(PARTIAL) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            std::fs::remove_dir_all(entry.path())?;
        } else {
            std::fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Keeps other processes from evicting a file while it is open, and dates it for the order of eviction. A cache that
/// allows neither is no reason to stop.
pub fn mark_in_use(file: &File) {
    // A memory card is spared a write for each run.
    const GRAIN: Duration = Duration::from_secs(60);
    let _ = file.try_lock_shared();
    let age = file.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    if age.is_none_or(|age| age > GRAIN) {
        let _ = file.set_modified(SystemTime::now());
    }
}

/// The name of the model that last made files from the weights with this tag.
pub fn recall_owner(tag: &str) -> Option<String> {
    std::fs::read_to_string(folder().ok()?.join(OWNERS).join(tag)).ok()
}

pub fn remember_owner(tag: &str, model: &str) {
    if let Ok(folder) = folder() {
        write_note(&folder.join(OWNERS).join(tag), model);
    }
}

/// A note is only a convenience, so a failure to write it is passed over.
fn write_note(note: &Path, text: &str) {
    let is_current = std::fs::read_to_string(note).is_ok_and(|stored| stored == text);
    if !is_current && let Ok(_lock) = lock(files::parent(note)) {
        let _ = files::write_bytes(note, text);
    }
}

/// The file that notes the path for a key. A stranger's picture may hold any text as a key.
fn path_note(key: &str) -> Option<PathBuf> {
    let is_key = key.chars().all(|letter| letter.is_ascii_hexdigit());
    Some(folder().ok().filter(|_| is_key)?.join(PATHS).join(key))
}

/// Where the file with this [`key`] was last used, if it is still there.
pub fn recall_path(key: &str) -> Option<String> {
    std::fs::read_to_string(path_note(key)?).ok().filter(|path| Path::new(path).exists())
}

/// Notes where the file with this [`key`] lies, so that a picture can name it without giving away its path.
pub fn remember_path(key: &str, path: &Path) {
    if let Some(note) = path_note(key) {
        write_note(&note, &path.to_string_lossy());
    }
}
