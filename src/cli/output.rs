//! Where `generate` writes.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use fewstep::files;

use crate::flags::{STANDARD_STREAM, require};

pub enum Destination {
    /// A new file in the current folder.
    Unnamed,
    StandardOutput,
    One(PathBuf),
    /// A file for each image.
    Pattern(Pattern),
}

/// A name with the image's number between its two parts.
pub struct Pattern {
    folder: PathBuf,
    before: String,
    digits: usize,
    after: String,
    first_number: usize,
}

impl Destination {
    /// Checks the `--output` option, so that no work is lost to a file that cannot be written.
    pub fn new(output: Option<&Path>) -> Result<Self> {
        let Some(path) = output else {
            files::check_writable(Path::new("fewstep.png"))?;
            return Ok(Self::Unnamed);
        };
        if path == STANDARD_STREAM {
            require!(
                !std::io::stdout().is_terminal(),
                "--output - writes a PNG to standard output, which is a terminal; redirect it, or name a file"
            );
            return Ok(Self::StandardOutput);
        }
        require!(!names_folder(path), "--output is {}, which is a folder; name a file", path.display());
        check_writable(path)?;
        Ok(Pattern::parse(path).map_or_else(|| Self::One(path.into()), Self::Pattern))
    }

    /// Writes the file that starts with image `number`, and returns its path if it has one.
    pub fn write(&self, number: usize, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Option<PathBuf>> {
        let path = match self {
            Self::Unnamed => {
                return files::write_new(|number| format!("fewstep-{number:04}.png").into(), contents).map(Some);
            }
            Self::StandardOutput => {
                let mut stream = std::io::stdout().lock();
                let written = contents(&mut stream).and_then(|()| Ok(stream.flush()?));
                return written.context("cannot write the picture to standard output").map(|()| None);
            }
            Self::One(path) => path.clone(),
            Self::Pattern(pattern) => pattern.path(number),
        };
        write_whole(&path, contents).map(|()| Some(path))
    }
}

impl Pattern {
    /// The first `%d` or `%0Nd` in the file's name. Any other `%` is a letter of the name.
    fn parse(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        name.match_indices('%').find_map(|(at, _)| {
            let (width, after) = name[at + 1..].split_once('d')?;
            let digits: u8 = if width.is_empty() { 0 } else { width.strip_prefix('0')?.parse().ok()? };
            Some(Self {
                folder: path.parent()?.into(),
                before: name[..at].into(),
                digits: digits.into(),
                after: after.into(),
                first_number: 0,
            })
        })
    }

    fn path(&self, image_number: usize) -> PathBuf {
        let Self { folder, before, digits, after, first_number } = self;
        folder.join(format!("{before}{:0digits$}{after}", first_number + image_number))
    }

    /// Numbers the files from one past the highest that is already there, so that none is replaced.
    pub fn continue_after_existing(&mut self) -> Result<()> {
        let first = self.path(0);
        let folder = files::parent(&first);
        if !folder.exists() {
            return Ok(());
        }
        let entries = folder.read_dir().with_context(|| format!("cannot list {}", folder.display()))?;
        let numbers = entries.flatten().filter_map(|entry| self.number_in(entry.file_name().to_str()?));
        self.first_number = numbers.max().map_or(0, |highest| highest as usize + 1);
        Ok(())
    }

    fn number_in(&self, name: &str) -> Option<u32> {
        name.strip_prefix(&self.before)?.strip_suffix(&self.after)?.parse().ok()
    }
}

pub fn names_folder(path: &Path) -> bool {
    path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator)
}

/// Fails unless [`write_whole`] could make the file and the folders that it lacks. It makes none of them, since the
/// run may yet be refused.
pub fn check_writable(path: &Path) -> Result<()> {
    let is_missing = |folder: &&Path| !folder.as_os_str().is_empty() && folder.symlink_metadata().is_err();
    let first_to_make = path.ancestors().skip(1).take_while(is_missing).last().unwrap_or(path);
    let folder = files::parent(first_to_make);
    ensure!(folder.is_dir(), "cannot write {}, because {} is not a folder", path.display(), folder.display());
    files::check_writable(first_to_make)
}

/// Writes all of a file or none of it, and first makes the folders that it lacks.
pub fn write_whole(path: &Path, contents: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let folder = files::parent(path);
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    files::write_whole(path, contents)
}
