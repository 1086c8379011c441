//! The on-disk format of a model, the hub download and the cache.
//!
//! A bundle is a folder with a manifest, an ONNX graph and that graph's weights. `docs/models.md`
//! specifies it.

mod assumption;
pub mod cache;
pub mod checksum;
mod component;
pub mod files;
#[cfg(feature = "download")]
pub mod hub;
mod manifest;
pub mod onnx;
pub mod tables;
mod update;
mod weights;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::manifest::StoredManifest;
use crate::sampler::Variance;

pub use assumption::Assumption;
pub use component::{Component, Role};
pub use manifest::{Defaults, Latent, Manifest, Text};
pub use weights::{Weights, WeightsHash};
pub use writer::{BundleWriter, NetworkWriter, Written};

pub const MANIFEST: &str = "fewstep.json";
/// The denoiser's configuration in diffusers, if it came from there.
pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
/// The folder in a bundle for files made from it for one kind of machine.
pub const PACKED: &str = "packed";

/// The graph's inputs: `[batch, channels, height, width]` and `[batch]`, both `f32`.
pub const SAMPLE: &str = "sample";
pub const TIMESTEP: &str = "timestep";
pub const PREDICTION: &str = "out_sample";

/// The text encoder's input, and its output, which is the denoiser's third input.
pub const TOKENS: &str = "tokens";
pub const CONTEXT: &str = "context";
/// The autoencoder's two sides.
pub const IMAGE: &str = "image";
pub const LATENT: &str = "latent";
/// The tensor among a quantised decoder's weights that holds its codes.
pub const CODEBOOK: &str = "quantize.embedding.weight";

/// The denoiser's output for a variance head, with which the names of the head's nodes and tensors start.
pub fn head_output(head: Variance) -> String {
    format!("variance_head_{head}")
}

/// A model in fewstep's format: a folder with an ONNX graph, its weights and its schedule.
#[derive(Clone, Debug)]
pub struct Bundle {
    folder: PathBuf,
    manifest: Manifest,
    file_hashes: BTreeMap<String, String>,
    /// The denoiser comes first.
    networks: Vec<Component>,
}

impl Bundle {
    /// Opens the bundle in `folder`, and checks all its files but the weights, which are checked when they are read.
    pub fn open(folder: &Path) -> Result<Self> {
        let _held = update::hold(folder)?;
        let bundle = Self::described(folder, StoredManifest::read(&folder.join(MANIFEST))?);
        for name in bundle.manifest.hashed_files() {
            if let Some(hash) = bundle.file_hashes.get(&name) {
                let contents = bundle.denoiser().map(&name)?;
                ensure!(blake3::hash(&contents).to_hex().as_str() == hash, bundle.denoiser().damaged(&name));
            }
        }
        Ok(bundle)
    }

    fn described(folder: &Path, StoredManifest { manifest, files }: StoredManifest) -> Self {
        let networks = manifest.hashes().map(|(role, hash)| Component::open(folder, role, hash)).collect();
        Self { folder: folder.into(), manifest, file_hashes: files, networks }
    }

    fn into_cached(mut self) -> Self {
        self.networks.iter_mut().for_each(|network| network.is_cached = true);
        self
    }

    /// Fails if any network's weights are damaged.
    pub fn check_weights(&self) -> Result<()> {
        self.networks().try_for_each(|network| network.weights().map(drop))
    }

    /// What changes when the manifest or any of the bundle's files does.
    pub fn key(&self) -> Result<String> {
        let graphs = self.networks().filter(|network| !self.file_hashes.contains_key(&network.role.graph_file()));
        let unhashed: Vec<_> = graphs.filter_map(|network| network.graph_bytes().ok()).collect();
        let described = serde_json::to_vec(&(&self.manifest, &self.file_hashes))?;
        Ok(cache::key(&unhashed.iter().map(|graph| &graph[..]).chain([&described[..]]).collect::<Vec<_>>()))
    }

    /// The folder that holds the bundle.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// What the bundle says about its model.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn denoiser(&self) -> &Component {
        &self.networks[0]
    }

    pub fn networks(&self) -> impl Iterator<Item = &Component> {
        self.networks.iter()
    }
}
