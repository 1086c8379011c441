//! Where a checkpoint is, from the name that a user gives it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::from_hub;
use super::lookup::Checkpoint;
use crate::progress::Progress;

pub enum Location {
    File(PathBuf),
    Folder(PathBuf),
    Hub(String),
}

impl Location {
    /// A path that exists is local; anything else must have the form of a hub id.
    pub fn parse(name: &Path) -> Result<Self> {
        let is_onnx = name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
        if name.is_dir() {
            Ok(Self::Folder(name.into()))
        } else if name.exists() {
            Ok(Self::File(name.into()))
        } else if let Some(id) = name.to_str().filter(|id| is_hub_id(id) && !is_onnx) {
            Ok(Self::Hub(id.into()))
        } else {
            bail!(
                "{} does not exist; a model is a folder, an .onnx file or a hub id such as google/ddpm-cifar10-32",
                name.display()
            )
        }
    }

    /// What a bundle calls its model. It goes into pictures, so it is never a whole path.
    pub fn name(&self) -> String {
        match self {
            Self::Hub(id) => id.clone(),
            Self::File(path) | Self::Folder(path) => {
                // A path such as `.` has no name of its own.
                let named =
                    if path.file_name().is_some() { path.clone() } else { path.canonicalize().unwrap_or_default() };
                named.file_name().unwrap_or("model".as_ref()).to_string_lossy().into()
            }
        }
    }

    /// The checkpoint, with all the files that `locate` asks for, downloaded if need be.
    pub fn fetch(&self, progress: &Progress, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
        let checkpoint = match self {
            Self::File(path) => Checkpoint::in_file(path),
            Self::Folder(folder) => Checkpoint::in_folder(folder),
            Self::Hub(id) => return from_hub::fetch(id, progress, locate),
        };
        locate(&checkpoint)?;
        Ok(checkpoint)
    }

    /// Whether [`Self::fetch`] would download no weights.
    pub fn is_at_hand(&self, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
        if let Self::Hub(id) = self { from_hub::is_cached(id, locate) } else { true }
    }
}

/// Whether `text` is `owner/name` in the letters that the hub allows.
fn is_hub_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}
