//! One repository's place in the hub's cache, laid out as `huggingface_hub` does it.
//!
//! `blobs/` holds each file under its hash, `snapshots/COMMIT/` links to those under the files' names, and
//! `refs/main` names the commit. `.no_exist/COMMIT/` has an empty file for each that the repository lacks.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ring::digest;

use super::POLL_INTERVAL;
use super::client::MAIN;
use crate::Progress;
use crate::bundle::files;

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// `HF_HOME`. Its default is the same on every system.
pub(super) fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub fn cache_folder() -> Result<PathBuf> {
    let named = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home()?.join("hub"))).context("there is no folder for downloads; set HF_HOME or HOME")
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check that HF_HOME is writable and has free space", path.display())
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    locks: PathBuf,
}

impl Store {
    pub fn new(id: &str) -> Result<Self> {
        let cache = cache_folder()?;
        let name = format!("models--{}", id.replace('/', "--"));
        Ok(Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) })
    }

    fn reference(&self) -> PathBuf {
        self.folder.join("refs").join(MAIN)
    }

    pub fn commit(&self) -> Option<String> {
        Some(std::fs::read_to_string(self.reference()).ok()?.trim().to_owned())
    }

    fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn find(&self, file: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit()?, file)).filter(|path| path.is_file())
    }

    pub fn is_noted_absent(&self, file: &str) -> bool {
        self.commit().is_some_and(|commit| self.absence(&commit, file).exists())
    }

    pub fn note_absent(&self, commit: &str, file: &str) {
        let path = self.absence(commit, file);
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

    /// Gives a blob its name in a commit, which becomes the branch's. The blob's lock must be held.
    pub fn link(&self, commit: &str, file: &str, blob: &Path) -> Result<PathBuf> {
        let path = self.snapshot(commit, file);
        if path.canonicalize().ok() != blob.canonicalize().ok() {
            replace_with_link(&path, file, blob).with_context(|| cannot_write(&path))?;
        }
        if self.commit().as_deref() != Some(commit) {
            let reference = self.reference();
            std::fs::create_dir_all(files::parent(&reference)).with_context(|| cannot_write(&reference))?;
            files::write_whole(&reference, |out| Ok(out.write_all(commit.as_bytes())?))?;
        }
        Ok(path)
    }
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

/// Whether a file in a snapshot has the hash that its blob is named by. A copy has no such name, and is trusted.
pub fn is_intact(path: &Path) -> bool {
    let Ok(blob) = path.read_link() else { return true };
    has_contents(path, &blob.file_name().unwrap_or_default().to_string_lossy(), None)
}

/// The hub tags a large file with its SHA-256, and a small one with git's SHA-1 of the blob. Of a mirror's other
/// tags, only the size can be checked.
pub fn has_contents(path: &Path, etag: &str, size: Option<u64>) -> bool {
    let matches = || -> std::io::Result<bool> {
        let mut file = File::open(path)?;
        let len = file.metadata()?.len();
        if size.is_some_and(|size| size != len) {
            return Ok(false);
        }
        let is_hexadecimal = etag.chars().all(|letter| letter.is_ascii_hexdigit());
        let (algorithm, prefix) = match etag.len() {
            64 if is_hexadecimal => (&digest::SHA256, String::new()),
            40 if is_hexadecimal => (&digest::SHA1_FOR_LEGACY_USE_ONLY, format!("blob {len}\0")),
            _ => return Ok(true),
        };
        let mut hash = digest::Context::new(algorithm);
        hash.update(prefix.as_bytes());
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = file.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        let digits: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digits.eq_ignore_ascii_case(etag))
    };
    matches().unwrap_or(false)
}
