//! Reading and writing files: mappings, JSON, and writes that are all or nothing.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tempfile::{NamedTempFile, TempDir};

use crate::error::require;

/// The start of the name of a file or folder that is still being written.
pub const PARTIAL: &str = ".fewstep-partial-";

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Maps a file for reading.
pub fn map(path: &Path) -> Result<Mmap> {
    map_open(&open(path)?, path)
}

#[allow(unsafe_code)]
pub fn map_open(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: this holds only while no one writes to the file. fewstep replaces files by renaming,
    // which leaves a mapping intact; another program that truncates one ends this process.
    let mapping = unsafe { Mmap::map(file) }.with_context(|| format!("cannot map {}", path.display()))?;
    ensure!(
        !mapping.starts_with(b"version https://git-lfs"),
        "{} is a git-lfs pointer, not the file itself; run `git lfs pull` in that repository",
        path.display()
    );
    Ok(mapping)
}

/// Takes a part of a mapped file out of the process's memory. The system may still cache it.
#[allow(unsafe_code)]
pub fn release(file: &Mmap, bytes: Range<usize>) {
    // SAFETY: `map` makes shared mappings of files, whose pages come back unchanged when they are
    // read again. It is only advice, so a refusal changes nothing.
    #[cfg(unix)]
    let _ = unsafe { file.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
}

/// Reads UTF-8, or the Unicode encoding that a byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not text in UTF-8; save it as that", path.display());
    Ok(text.into())
}

/// A JSON object. It is parsed as JSON5 because Python writes `-Infinity` and `NaN`, which become null.
pub fn parse_json(text: &str) -> Result<Map<String, Value>> {
    Ok(json5::from_str(text)?)
}

pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    parse_json(&read_text(path)?)
        .with_context(|| format!("{} is not a JSON object; correct it or fetch it again", path.display()))
}

/// Reads one of our own JSON files, unless its format is newer than `newest`.
pub fn read_versioned(path: &Path, newest: u64) -> Result<Map<String, Value>> {
    let fields = read_json(path)?;
    check_version(path, &fields, newest).map(|()| fields)
}

pub fn check_version(path: &Path, fields: &Map<String, Value>, newest: u64) -> Result<()> {
    let version = fields.get("format_version").and_then(Value::as_u64).unwrap_or(0);
    ensure!(
        version <= newest,
        "{} has format_version {version}, but this fewstep reads up to {newest}; update fewstep",
        path.display()
    );
    Ok(())
}

/// Converts JSON fields to a type, naming the field that does not fit.
pub fn parse<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| anyhow::anyhow!("{error}"))
}

/// The folder that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new file in `folder` that is deleted unless it is persisted.
pub fn partial_file(folder: &Path) -> std::io::Result<NamedTempFile> {
    // The crate's own files are private to their owner, which a picture should not be.
    tempfile::Builder::new().prefix(PARTIAL).make_in(folder, |path| File::create_new(path))
}

/// A folder that is deleted unless it is kept. While it is locked, its writer is alive.
pub struct PartialFolder {
    folder: TempDir,
    _lock: Option<File>,
}

impl PartialFolder {
    /// A new one in `parent`, which is made if need be. Those that killed writers left there are deleted.
    pub fn new(parent: &Path) -> std::io::Result<Self> {
        let hold = |folder: &Path| File::open(folder).ok().filter(|file| file.try_lock().is_ok());
        std::fs::create_dir_all(parent)?;
        for entry in
            parent.read_dir()?.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(PARTIAL))
        {
            // An empty one may be too new to be locked yet.
            let has_files = entry.path().read_dir().is_ok_and(|mut files| files.next().is_some());
            if let Some(_abandoned) = has_files.then(|| hold(&entry.path())).flatten() {
                // It may be another user's.
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let folder = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(parent)?;
        Ok(Self { _lock: hold(folder.path()), folder })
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

/// Makes the renames within a folder outlast a power cut.
pub fn sync_folder(folder: &Path) -> std::io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}

/// Refuses an output folder that holds anything.
pub fn require_free(folder: &Path) -> Result<()> {
    let is_free = folder.read_dir().map_or(!folder.exists(), |mut entries| entries.next().is_none());
    require!(is_free, "{} already exists; choose another --output, or delete it first", folder.display());
    Ok(())
}

/// Writes a whole file to the disk under a temporary name beside `path`.
pub fn write_partial(path: &Path, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<NamedTempFile> {
    let write = || -> Result<NamedTempFile> {
        let partial = partial_file(parent(path))?;
        let mut writer = BufWriter::new(partial.as_file());
        contents(&mut writer)?;
        writer.into_inner().map_err(std::io::IntoInnerError::into_error)?.sync_all()?;
        Ok(partial)
    };
    // An error that came from making the contents already says where.
    write().map_err(|error| {
        if error.chain().count() == 1 && error.is::<std::io::Error>() {
            error.context(cannot_write(path))
        } else {
            error
        }
    })
}

/// Writes a file so that `path` holds either all of it or what it held before.
pub fn write_whole(path: &Path, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    write_partial(path, contents)?
        .persist(path)
        .map(drop)
        .map_err(|failure| failure.error)
        .with_context(|| cannot_write(path))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; check that its folder is writable and has free space", path.display())
}
