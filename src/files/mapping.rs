//! Files that are mapped for reading.

use std::fs::{File, Metadata};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

/// A shared, read-only mapping of a file. It cannot be made from anonymous memory, whose pages would come back as
/// zeros after [`Self::release`].
#[derive(Debug)]
pub struct MappedFile {
    mapping: Mmap,
    path: PathBuf,
    stamp: FileStamp,
}

/// What changes when a file is written to.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct FileStamp {
    len: u64,
    /// In nanoseconds since 1970.
    modified: Option<i128>,
}

impl FileStamp {
    pub fn of(metadata: &Metadata) -> Self {
        let since_1970 = |time: SystemTime| match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        Self { len: metadata.len(), modified: metadata.modified().ok().map(since_1970) }
    }
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open {}", path.display()))
}

pub fn map(path: &Path) -> Result<MappedFile> {
    MappedFile::new(&open(path)?, path)
}

impl MappedFile {
    /// Maps `file`, which was opened at `path`.
    #[allow(unsafe_code)]
    pub fn new(file: &File, path: &Path) -> Result<Self> {
        let failure = || format!("cannot map {}", path.display());
        let stamp = FileStamp::of(&file.metadata().with_context(failure)?);
        // SAFETY: this holds only while no one writes to the file. fewstep replaces files by renaming,
        // which leaves a mapping intact; another program that truncates one ends this process.
        let mapping = unsafe { Mmap::map(file) }.with_context(failure)?;
        ensure!(
            !mapping.starts_with(b"version https://git-lfs"),
            "{} is a git-lfs pointer, not the file itself; run `git lfs pull` in that repository",
            path.display()
        );
        Ok(Self { mapping, path: path.into(), stamp })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The file's stamp when it was mapped.
    pub fn stamp(&self) -> FileStamp {
        self.stamp
    }

    /// Takes what has been read out of this process's memory. It can be read again, and the system may still cache it.
    #[allow(unsafe_code)]
    pub fn release(&self) {
        #[cfg(unix)]
        // SAFETY: `new` makes only shared mappings of files, whose pages come back unchanged when they are read
        // again. It is only advice, so a refusal changes nothing.
        let _ = unsafe { self.mapping.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
    }

    /// Asks the system to start reading these bytes from the disk.
    pub fn prefetch(&self, bytes: Range<usize>) {
        #[cfg(unix)]
        let _ = self.mapping.advise_range(memmap2::Advice::WillNeed, bytes.start, bytes.len());
    }

    /// Runs `read`, which touches a few bytes here and there, with the system reading only their pages from the disk.
    pub fn without_read_ahead<T>(&self, read: impl FnOnce() -> T) -> T {
        #[cfg(unix)]
        let _ = self.mapping.advise(memmap2::Advice::Random);
        let result = read();
        #[cfg(unix)]
        let _ = self.mapping.advise(memmap2::Advice::Normal);
        // Cached pages are mapped along with their neighbours, which would count as this process's memory.
        self.release();
        result
    }

    /// Asks for huge pages, which are far quicker to map.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.mapping.advise(memmap2::Advice::HugePage);
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn released_bytes_come_back() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let bytes: Vec<u8> = (0..100_000u32).map(|at| at as u8 | 1).collect();
        std::fs::write(&file, &bytes).unwrap();
        let mapped = super::map(file.path()).unwrap();
        assert_eq!(*mapped, bytes);
        mapped.release();
        assert_eq!(*mapped, bytes);
    }
}
