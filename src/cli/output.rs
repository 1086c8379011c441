//! Where `generate` writes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use fewstep::files;

use crate::flags::{invalid, require};

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Png,
    Npy,
}

impl Format {
    pub fn of(output: Option<&Path>) -> Result<Self> {
        let Some(path) = output else { return Ok(Self::Png) };
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "png" => Ok(Self::Png),
            Some(extension) if extension == "npy" => Ok(Self::Npy),
            _ => Err(invalid(format!("--output is {}, but must end in .png or .npy", path.display()))),
        }
    }
}

pub enum Destination {
    /// A new file in the current folder.
    Unnamed,
    One(PathBuf),
    /// A file for each image, whose number stands between two parts of the name.
    Pattern {
        folder: PathBuf,
        before: String,
        digits: usize,
        after: String,
    },
}

impl Destination {
    /// Checks the `--output` option, so that no work is lost to a file that cannot be written.
    pub fn new(output: Option<&Path>) -> Result<Self> {
        let path = output.unwrap_or(Path::new("fewstep.png"));
        let folder = files::parent(path);
        require!(!path.is_dir(), "--output is {}, which is a folder; name a file", path.display());
        ensure!(
            folder.is_dir(),
            "cannot write {}, because there is no folder {}; create it first",
            path.display(),
            folder.display()
        );
        files::check_writable(path)?;
        Ok(match output {
            None => Self::Unnamed,
            Some(path) => Self::pattern(path).unwrap_or_else(|| Self::One(path.into())),
        })
    }

    /// The first `%d` or `%0Nd` in the file's name. Any other `%` is a letter of the name.
    fn pattern(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        name.match_indices('%').find_map(|(at, _)| {
            let (width, after) = name[at + 1..].split_once('d')?;
            let digits: u8 = if width.is_empty() { 0 } else { width.strip_prefix('0')?.parse().ok()? };
            Some(Self::Pattern {
                folder: path.parent()?.into(),
                before: name[..at].into(),
                digits: digits.into(),
                after: after.into(),
            })
        })
    }

    /// Writes the file that starts with image `number`, and returns its path.
    pub fn write(
        &self,
        number: usize,
        contents: impl FnOnce(&mut dyn std::io::Write) -> Result<()>,
    ) -> Result<PathBuf> {
        let path = match self {
            Self::Unnamed => return files::write_new(|number| format!("fewstep-{number:04}.png").into(), contents),
            Self::One(path) => path.clone(),
            Self::Pattern { folder, before, digits, after } => folder.join(format!("{before}{number:0digits$}{after}")),
        };
        files::write_whole(&path, contents).map(|()| path)
    }
}
