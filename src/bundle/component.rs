//! One of a bundle's networks: a graph and its weights.

use std::path::PathBuf;

use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};
use anyhow::{Context, Result};
use prost::Message;
use tract_onnx::pb::ModelProto;

use super::{Weights, onnx};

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
}

impl Component {
    /// What to say when one of its files cannot be used.
    pub fn damaged(&self, file: &str) -> String {
        format!(
            "{} is missing or damaged; copy or export the bundle again, or delete it if it is in the cache",
            self.folder.join(file).display()
        )
    }

    pub fn graph_path(&self) -> PathBuf {
        self.folder.join(self.role.graph_file())
    }

    pub fn graph_bytes(&self) -> Result<Vec<u8>> {
        std::fs::read(self.graph_path()).with_context(|| self.damaged(&self.role.graph_file()))
    }

    pub fn graph(&self) -> Result<ModelProto> {
        let model = ModelProto::decode(&*self.graph_bytes()?)
            .ok()
            .filter(|model| model.graph.as_ref().is_some_and(|graph| !onnx::has_nested_external(graph)));
        model.with_context(|| self.damaged(&self.role.graph_file()))
    }

    pub fn weights(&self) -> Result<Weights> {
        let (file, graph) = (self.role.weights_file(), self.graph()?.graph.unwrap_or_default());
        Weights::open(&self.folder, &file, &graph.initializer).with_context(|| self.damaged(&file))
    }

    /// The weights, checked against the manifest's hash. Anything derived from them is cached under
    /// that hash, so it is derived from these.
    pub fn verified_weights(&self) -> Result<Weights> {
        let weights = self.weights()?;
        let is_intact =
            (weights.hash() == self.hash).then_some(weights).context("the weights differ from the manifest's hash");
        is_intact.with_context(|| self.damaged(&self.role.weights_file()))
    }
}
