//! Where a checkpoint is, from the name that a user gives it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::from_hub;
use super::hub_name::HubName;
use super::lookup::Checkpoint;
use crate::progress::Progress;

pub enum Location {
    File(PathBuf),
    Folder(PathBuf),
    Hub(HubName),
}

impl Location {
    /// A path that exists is local; anything else must be a name on the hub, or an address there.
    pub fn parse(name: &Path) -> Result<Self> {
        if name.is_dir() {
            return Ok(Self::Folder(name.into()));
        }
        if name.exists() {
            return Ok(Self::File(name.into()));
        }
        let text = name.to_str().unwrap_or_default();
        if text.contains("://") {
            return HubName::parse_address(text).map(Self::Hub).with_context(|| {
                format!(
                    "{text} is not the address of a model, a folder or a file of weights on https://huggingface.co; download the file, and pass its path"
                )
            });
        }
        match HubName::parse(text) {
            Some(hub) if hub.file().is_none() || !starts_in_local_folder(text) => Ok(Self::Hub(hub)),
            _ => bail!(
                "{} does not exist; pass a file, a folder, a hub id such as google/ddpm-cifar10-32, or an address on the hub",
                name.display()
            ),
        }
    }

    /// The plain `owner/name`, if it is on the hub.
    pub fn hub_repository(&self) -> Option<&str> {
        if let Self::Hub(hub) = self { Some(&hub.repository) } else { None }
    }

    /// The file's path in its repository, if it is one file on the hub.
    pub fn hub_file(&self) -> Option<&str> {
        if let Self::Hub(hub) = self { hub.file() } else { None }
    }

    /// What a bundle calls its model. It goes into pictures, so it is never a whole path.
    pub fn name(&self) -> String {
        match self {
            Self::Hub(hub) => hub.to_string(),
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
            Self::Hub(hub) => match hub.file() {
                Some(file) => Checkpoint::in_file(&from_hub::fetch_file(hub, file, progress)?),
                None => return from_hub::fetch(hub, progress, locate),
            },
        };
        locate(&checkpoint)?;
        Ok(checkpoint)
    }

    /// The path of a local file or folder, or of one file from the hub, which is downloaded if need be.
    pub fn fetch_file(&self, progress: &Progress) -> Result<PathBuf> {
        match self {
            Self::File(path) | Self::Folder(path) => Ok(path.clone()),
            Self::Hub(hub) => {
                let file = hub.file().with_context(|| {
                    format!(
                        "{hub} does not exist here; for a file on the hub, add its name, as in {hub}/FILE.safetensors"
                    )
                })?;
                from_hub::fetch_file(hub, file, progress)
            }
        }
    }

    /// Whether [`Self::fetch`] would download no weights.
    pub fn is_at_hand(&self, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
        let Self::Hub(hub) = self else { return true };
        match hub.file() {
            Some(file) => from_hub::is_file_cached(hub, file),
            None => from_hub::is_cached(hub, locate),
        }
    }
}

/// `models/sd/x.safetensors` has the form of a file on the hub, but beside a folder `models` it is a mistyped path.
fn starts_in_local_folder(text: &str) -> bool {
    !text.contains('@') && text.split('/').next().is_some_and(|first| Path::new(first).is_dir())
}
