//! A run's output folder. It is a bundle from the first step on, with the run's own files in `training/`.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::identity::Identity;
use super::publish;
use super::state::State;
use crate::bundle::names::TRAINING;
use crate::bundle::{BundleWriter, Storage, cache};
use crate::error::{Field, invalid, message, require};
use crate::files;
use crate::picture::Decoding;
use crate::pipeline::Session;

const FORMAT_VERSION: u64 = 2;
const RUN: &str = "run.json";
const CHECKPOINT: &str = "checkpoint.bin";

/// `run.json`.
#[derive(Serialize, Deserialize)]
struct RunFile {
    format_version: u64,
    finished: bool,
    /// It decides the order of sums, and may have turned itself on.
    #[serde(default)]
    low_memory: bool,
    #[serde(flatten)]
    identity: Identity,
}

impl RunFile {
    fn write(&self, folder: &Path) -> Result<()> {
        files::write_bytes(&folder.join(RUN), serde_json::to_string_pretty(self)? + "\n")
    }
}

/// The unfinished run that is in the folder, and the lock that keeps it ours.
struct HeldRun {
    file: RunFile,
    _lock: File,
}

pub struct RunFolder {
    output: PathBuf,
    held: Option<HeldRun>,
}

impl RunFolder {
    /// Refuses a folder that holds anything but an unfinished run, or that lies within the `source` model.
    pub fn open(output: &Path, source: Option<&Path>) -> Result<Self> {
        let nearest = std::path::absolute(output)?.ancestors().find_map(|folder| folder.canonicalize().ok());
        let source = source.and_then(|source| source.canonicalize().ok());
        require!(
            !source.zip(nearest).is_some_and(|(source, nearest)| nearest.starts_with(source)),
            Field::Output,
            " ",
            output.display(),
            " lies in the model that is being trained; choose a folder outside it"
        );
        let mut folder = Self { output: output.into(), held: None };
        if folder.files().join(RUN).exists() {
            folder.hold()?;
        } else {
            files::require_free(output)?;
        }
        Ok(folder)
    }

    fn hold(&mut self) -> Result<()> {
        let own = self.files();
        let output = self.output.display();
        let path = own.join(RUN);
        let file: RunFile = files::parse(files::read_versioned(&path, FORMAT_VERSION)?)
            .with_context(|| message!(path.display(), " is damaged; choose another ", Field::Output))?;
        require!(
            !file.finished,
            "{output} already holds a finished model; choose another ",
            Field::Output,
            ", and pass this one to ",
            Field::Model,
            " to train it further"
        );
        let lock = File::create(own.join(cache::LOCK)).with_context(|| files::cannot_write(&own))?;
        match lock.try_lock() {
            Ok(()) => cache::remove_abandoned(&own).with_context(|| files::cannot_write(&own))?,
            Err(TryLockError::WouldBlock) => {
                bail!(message!(
                    "another fewstep is training in {output}; wait for it, or choose another ",
                    Field::Output
                ))
            }
            Err(TryLockError::Error(error)) => return Err(error).with_context(|| files::cannot_write(&own)),
        }
        self.held = Some(HeldRun { file, _lock: lock });
        Ok(())
    }

    /// The folder of the run's own files.
    pub fn files(&self) -> PathBuf {
        self.output.join(TRAINING)
    }

    /// Whether the unfinished run began with little memory.
    pub fn low_memory(&self) -> Option<bool> {
        self.held.as_ref().map(|held| held.file.low_memory)
    }

    /// A run of format 1 goes on with its pictures as it began with them.
    pub fn decoding(&self) -> Decoding {
        let is_first_format = self.held.as_ref().is_some_and(|held| held.file.format_version == 1);
        if is_first_format { Decoding::Raw } else { Decoding::AsSeen }
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.files().join(CHECKPOINT)
    }

    /// The nearest folder that exists, which is on the output's disk.
    pub fn nearest(&self) -> &Path {
        self.output.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("."))
    }

    /// Creates the folder, or checks that the run in it is this one.
    pub fn begin(&mut self, identity: Identity, session: &Session, state: &mut State) -> Result<()> {
        if let Some(held) = &self.held {
            let Some(option) = held.file.identity.difference(&identity) else { return Ok(()) };
            return Err(invalid!(
                self.output.display(),
                " holds an unfinished run with another ",
                option,
                "; repeat that run's command, or choose another ",
                Field::Output
            ));
        }
        let writer = BundleWriter::new(&self.output, Storage::Copy)?;
        let manifest = publish::write_model(&writer, &self.output, session, state)?;
        writer.keep_rest(session.bundle(), &manifest)?;
        writer.write_manifest(manifest)?;
        let own = writer.folder().join(TRAINING);
        std::fs::create_dir(&own).with_context(|| files::cannot_write(&self.output))?;
        let low_memory = session.device().low_memory;
        RunFile { format_version: FORMAT_VERSION, finished: false, low_memory, identity }.write(&own)?;
        writer.finish()?;
        self.hold()
    }

    /// Makes the moving average the folder's model.
    pub fn publish(&self, session: &Session, state: &mut State) -> Result<()> {
        let writer = BundleWriter::within(&self.files(), &self.output, Storage::Copy)?;
        let manifest = publish::write_model(&writer, &self.output, session, state)?;
        writer.update(manifest)
    }

    /// Marks the published model as final, and frees the checkpoint's space.
    pub fn finish(mut self) -> Result<()> {
        let Some(mut held) = self.held.take() else { return Ok(()) };
        held.file.finished = true;
        held.file.write(&self.files())?;
        for name in [CHECKPOINT, cache::LOCK] {
            // The model is complete whether or not these go.
            let _ = std::fs::remove_file(self.files().join(name));
        }
        Ok(())
    }
}
