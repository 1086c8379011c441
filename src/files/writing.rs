//! Files and folders that take their names only when they are whole.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempDir};

use crate::error::{Field, require};

/// The start of the name of a file or folder that is still being written.
pub const PARTIAL: &str = ".fewstep-partial-";

/// The folder that holds `path`, which is `.` for a bare name.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check that its folder is writable and has free space", path.display())
}

/// Fails if no file can be made beside `path`. Asking before the work begins keeps that from being lost.
pub fn check_writable(path: &Path) -> Result<()> {
    partial_file(parent(path)).map(drop).with_context(|| cannot_write(path))
}

/// A new file in `folder` that is deleted unless it is persisted.
pub fn partial_file(folder: &Path) -> io::Result<NamedTempFile> {
    // The crate's own files are private to their owner, which a picture should not be.
    tempfile::Builder::new().prefix(PARTIAL).make_in(folder, |path| File::create_new(path))
}

/// Writes a whole file to the disk under a temporary name beside `path`.
fn write_partial(path: &Path, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<NamedTempFile> {
    let write = || -> Result<NamedTempFile> {
        let partial = partial_file(parent(path))?;
        let mut writer = BufWriter::new(partial.as_file());
        contents(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        Ok(partial)
    };
    write().map_err(|error| {
        // Any other error came from making the contents, and already says where.
        let is_of_writing = error.chain().count() == 1 && error.is::<io::Error>();
        if is_of_writing { error.context(cannot_write(path)) } else { error }
    })
}

/// Writes a file so that `path` holds either all of it or what it held before.
pub fn write_whole(path: &Path, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let partial = write_partial(path, contents)?;
    partial.persist(path).map(drop).map_err(|failure| failure.error).with_context(|| cannot_write(path))
}

/// [`write_whole`], for contents that are already in memory.
pub fn write_bytes(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    write_whole(path, |file| Ok(file.write_all(bytes.as_ref())?))
}

/// Writes a whole file under the first of `name(1)`, `name(2)` and so on that is free, and returns that path.
/// The names must lie in one folder.
pub fn write_new(
    name: impl Fn(usize) -> PathBuf,
    contents: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<PathBuf> {
    let mut number = 1;
    let mut partial = write_partial(&name(number), contents)?;
    loop {
        let path = name(number);
        match partial.persist_noclobber(&path) {
            Ok(_) => return Ok(path),
            Err(failure) if failure.error.kind() == io::ErrorKind::AlreadyExists => partial = failure.file,
            Err(failure) => return Err(failure.error).with_context(|| cannot_write(&path)),
        }
        number += 1;
    }
}

/// A folder that is deleted unless it is kept. While it is locked, its writer is alive.
pub struct PartialFolder {
    folder: TempDir,
    _lock: Option<File>,
}

impl PartialFolder {
    /// A new one in `parent`, which is made if need be. Those that killed writers left there are deleted.
    pub fn new(parent: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(parent)?;
        for entry in parent.read_dir()?.flatten() {
            if entry.file_name().to_string_lossy().starts_with(PARTIAL) {
                remove_if_abandoned(&entry.path());
            }
        }
        let folder = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(parent)?;
        Ok(Self { _lock: try_lock(folder.path()), folder })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Gives it its name. Only an empty folder is replaced.
    pub fn keep_as(mut self, destination: &Path) -> Result<()> {
        std::fs::rename(self.path(), destination).with_context(|| cannot_write(destination))?;
        self.folder.disable_cleanup(true);
        Ok(())
    }
}

fn try_lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|file| file.try_lock().is_ok())
}

fn remove_if_abandoned(folder: &Path) {
    // An empty one may be too new to be locked yet.
    let has_files = folder.read_dir().is_ok_and(|mut files| files.next().is_some());
    if has_files && let Some(_lock) = try_lock(folder) {
        // It may be another user's.
        let _ = std::fs::remove_dir_all(folder);
    }
}

/// Makes the renames within a folder outlast a power cut.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// Refuses an output folder that holds anything.
pub fn require_free(folder: &Path) -> Result<()> {
    let is_free = folder.read_dir().map_or(!folder.exists(), |mut entries| entries.next().is_none());
    require!(is_free, folder.display(), " already exists; choose another ", Field::Output, ", or delete it first");
    Ok(())
}
