//! One of a bundle's networks: a graph and its weights.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use memmap2::Mmap;
use prost::Message;
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};
use tract_onnx::pb::ModelProto;

use super::cache::Damaged;
use super::{Weights, files, onnx};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    Denoiser,
    Encoder,
    Decoder,
    Text,
}

impl Role {
    pub fn graph_file(self) -> String {
        format!("{self}.onnx")
    }

    pub fn weights_file(self) -> String {
        format!("{self}.weights")
    }
}

#[derive(Clone, Debug)]
pub struct Component {
    pub folder: PathBuf,
    pub role: Role,
    /// What the manifest says that the weights' hash is.
    pub hash: String,
    /// The graph and the weights as they were when the manifest was read. A packed bundle runs without the weights.
    opened: Arc<[(String, Option<File>); 2]>,
    /// Set once the weights are known to have the hash.
    verified: Arc<OnceLock<()>>,
    /// Whether it was made for the cache, and so can be made again.
    pub(super) is_cached: bool,
}

impl Component {
    pub(super) fn open(folder: &Path, role: Role, hash: &str) -> Self {
        let opened =
            [role.graph_file(), role.weights_file()].map(|name| (name.clone(), File::open(folder.join(name)).ok()));
        Self {
            folder: folder.into(),
            role,
            hash: hash.into(),
            opened: opened.into(),
            verified: Arc::default(),
            is_cached: false,
        }
    }

    pub(super) fn opened(&self, name: &str) -> Option<&File> {
        self.opened.iter().find(|(own, _)| own == name)?.1.as_ref()
    }

    pub(super) fn map(&self, name: &str) -> Result<Mmap> {
        let path = self.folder.join(name);
        // Trying again gives the system's own reason.
        let mapping = self.opened(name).map_or_else(|| files::map(&path), |file| files::map_open(file, &path));
        mapping.map_err(|error| self.blame(name, error))
    }

    /// Says of an error that one of its files is at fault, in the form that has a cached bundle made again.
    fn blame(&self, file: &str, error: anyhow::Error) -> anyhow::Error {
        let message = self.damaged(file);
        if self.is_cached {
            error.context(Damaged { folder: self.folder.clone(), message })
        } else {
            error.context(message)
        }
    }

    /// Fails if training has replaced the files, for a runtime that has opened them by their names.
    pub fn check_unchanged(&self) -> Result<()> {
        let modified = |metadata: std::io::Result<std::fs::Metadata>| metadata.ok()?.modified().ok();
        let is_same = |(name, file): &(String, Option<File>)| {
            file.as_ref().is_none_or(|file| modified(file.metadata()) == modified(self.folder.join(name).metadata()))
        };
        anyhow::ensure!(
            self.opened.iter().all(is_same),
            "{} was replaced after it was opened; load it again",
            self.folder.display()
        );
        Ok(())
    }

    /// What to say when one of its files cannot be used.
    pub fn damaged(&self, file: &str) -> String {
        format!("{} is missing or damaged; copy or export the bundle again", self.folder.join(file).display())
    }

    pub fn graph_path(&self) -> PathBuf {
        self.folder.join(self.role.graph_file())
    }

    pub fn graph_bytes(&self) -> Result<Mmap> {
        self.map(&self.role.graph_file())
    }

    pub fn graph(&self) -> Result<ModelProto> {
        let model = ModelProto::decode(&*self.graph_bytes()?)
            .ok()
            .filter(|model| model.graph.as_ref().is_some_and(|graph| !onnx::has_nested_external(graph)));
        model.with_context(|| self.damaged(&self.role.graph_file()))
    }

    /// The weights, checked against the manifest's hash on the first call.
    pub fn weights(&self) -> Result<Weights> {
        let file = self.role.weights_file();
        let graph = self.graph()?.graph.unwrap_or_default();
        let weights = Weights::new(self.map(&file)?, &file, &graph.initializer).and_then(|weights| {
            let is_intact = self.verified.get().is_some() || weights.hash() == self.hash;
            is_intact.then_some(weights).context("the weights differ from the manifest's hash")
        });
        weights.inspect(|_| _ = self.verified.set(())).map_err(|error| self.blame(&file, error))
    }
}
