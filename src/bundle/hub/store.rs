//! One repository's place in the hub's cache, laid out as `huggingface_hub` does it.
//!
//! `blobs/` holds each file under its hash, `snapshots/COMMIT/` links to those under the files' names, and
//! `refs/REVISION` names the commit of a branch or a tag. `.no_exist/COMMIT/` has an empty file for each that the
//! repository lacks.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::cancellation::POLL_INTERVAL;
use super::environment::cache_folder;
use crate::files;
use crate::progress::Progress;

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check that HF_HOME is writable and has free space", path.display())
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    locks: PathBuf,
    /// A branch, a tag, another ref or a commit.
    revision: String,
}

impl Store {
    pub fn new(id: &str, revision: &str) -> Result<Self> {
        let cache = cache_folder()?;
        let name = format!("models--{}", id.replace('/', "--"));
        Ok(Self { folder: cache.join(&name), locks: cache.join(".locks").join(name), revision: revision.into() })
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    fn ref_file(&self) -> PathBuf {
        self.folder.join("refs").join(&self.revision)
    }

    /// The commit that the revision was at when it was last downloaded from.
    pub fn commit(&self) -> Option<String> {
        if is_whole_commit_hash(&self.revision) {
            return Some(self.revision.clone());
        }
        Some(std::fs::read_to_string(self.ref_file()).ok()?.trim().to_owned())
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn find(&self, file: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit()?, file)).filter(|path| path.is_file())
    }

    pub fn is_noted_absent(&self, file: &str) -> bool {
        self.commit().is_some_and(|commit| self.absence_marker(&commit, file).exists())
    }

    pub fn note_absent(&self, commit: &str, file: &str) {
        let path = self.absence_marker(commit, file);
        // Without the note, the hub is only asked again.
        let _ = std::fs::create_dir_all(files::parent(&path)).and_then(|()| File::create(&path));
    }

    /// Waits to be the only process, Python's included, that writes this blob.
    pub fn lock(&self, etag: &str, progress: &Progress) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        let created = std::fs::create_dir_all(&self.locks).and_then(|()| File::create(&path));
        let lock = created.with_context(|| cannot_write(&path))?;
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(lock),
                Err(TryLockError::WouldBlock) => std::thread::sleep(POLL_INTERVAL),
                Err(TryLockError::Error(error)) => return Err(error).with_context(|| cannot_write(&path)),
            }
            progress.check()?;
        }
    }

    /// Gives a blob its name in a commit, which becomes the revision's. The blob's lock must be held.
    pub fn link(&self, commit: &str, file: &str, blob: &Path) -> Result<PathBuf> {
        let path = self.snapshot(commit, file);
        if path.canonicalize().ok() != blob.canonicalize().ok() {
            replace_with_link(&path, file, blob).with_context(|| cannot_write(&path))?;
        }
        if self.commit().as_deref() != Some(commit) {
            let ref_file = self.ref_file();
            std::fs::create_dir_all(files::parent(&ref_file)).with_context(|| cannot_write(&ref_file))?;
            files::write_bytes(&ref_file, commit)?;
        }
        Ok(path)
    }
}

/// Such a revision needs no file in `refs/`. A shortened hash gets one, as a tag does.
fn is_whole_commit_hash(revision: &str) -> bool {
    [40, 64].contains(&revision.len()) && revision.chars().all(|letter| matches!(letter, '0'..='9' | 'a'..='f'))
}

/// The link is relative, so that the cache can be moved. A disk without symbolic links gets a copy.
fn replace_with_link(path: &Path, file: &str, blob: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(files::parent(path))?;
    let to_repository = "../".repeat(1 + Path::new(file).components().count());
    let target = Path::new(&to_repository).join("blobs").join(blob.file_name().unwrap_or_default());
    let make = |link: &Path| {
        #[cfg(unix)]
        if std::os::unix::fs::symlink(&target, link).is_ok() {
            return Ok(());
        }
        std::fs::copy(files::parent(link).join(&target), link).and_then(|_| File::open(link)?.sync_all())
    };
    tempfile::Builder::new().prefix(files::PARTIAL).make_in(files::parent(path), make)?.persist(path)?;
    files::sync_folder(files::parent(path))
}
