//! The on-disk format of a model, the hub download and the cache.
//!
//! A bundle is a folder with a manifest, an ONNX graph and that graph's weights. `docs/models.md`
//! specifies it.

pub mod cache;
pub mod files;
#[cfg(feature = "download")]
pub mod hub;
mod manifest;
pub mod onnx;
pub mod tables;
mod weights;
mod writer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use prost::Message;
use tract_onnx::pb::ModelProto;

pub use manifest::Manifest;
pub use weights::Weights;
pub use writer::BundleWriter;

pub const MANIFEST: &str = "fewstep.json";
pub const GRAPH: &str = "denoiser.onnx";
pub const WEIGHTS: &str = "denoiser.weights";
/// The folder in a bundle for files made from it for one kind of machine.
pub const PACKED: &str = "packed";

/// The graph's inputs: `[batch, channels, height, width]` and `[batch]`, both `f32`.
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";

/// A model in fewstep's format: a folder with an ONNX graph, its weights and its schedule.
#[derive(Clone, Debug)]
pub struct Bundle {
    folder: PathBuf,
    manifest: Manifest,
}

impl Bundle {
    /// Opens the bundle in `folder`, reading only its manifest.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self { folder: folder.into(), manifest: Manifest::read(&folder.join(MANIFEST))? })
    }

    /// The folder that holds the bundle.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the bundle says about its model.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// What to say when the bundle's `file` cannot be used.
    pub(crate) fn damaged(&self, file: &str) -> String {
        format!(
            "{} is missing or damaged; copy or export the bundle again, or delete it if it is in the cache",
            self.folder.join(file).display()
        )
    }

    pub(crate) fn graph_bytes(&self) -> Result<Vec<u8>> {
        std::fs::read(self.folder.join(GRAPH)).with_context(|| self.damaged(GRAPH))
    }

    pub(crate) fn graph(&self) -> Result<ModelProto> {
        let model = ModelProto::decode(&*self.graph_bytes()?).with_context(|| self.damaged(GRAPH))?;
        model.graph.is_some().then_some(model).with_context(|| self.damaged(GRAPH))
    }

    pub(crate) fn weights(&self) -> Result<Weights> {
        Weights::open(&self.folder.join(WEIGHTS)).with_context(|| self.damaged(WEIGHTS))
    }

    /// Checks the weights against the manifest's hash. Anything derived from them is cached under
    /// that hash, so this comes before deriving it.
    pub(crate) fn verify(&self) -> Result<()> {
        let graph = self.graph()?.graph.unwrap_or_default();
        let hash = self.weights()?.hash(&graph.initializer).with_context(|| self.damaged(WEIGHTS))?;
        (hash == self.manifest.weights_hash)
            .then_some(())
            .context("the weights differ from the manifest's hash")
            .with_context(|| self.damaged(WEIGHTS))
    }
}
