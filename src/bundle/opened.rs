//! A bundle that has been opened.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::component::{self, Component, Sources};
use super::manifest::Manifest;
use super::manifest_file::ManifestFile;
use super::names::{self, CONFIG, DENOISER, TOKENIZER, TRAINING};
use super::{cache, update};
use crate::files;

/// A model in fewstep's format.
#[derive(Clone, Debug)]
pub struct Bundle {
    folder: PathBuf,
    manifest: Manifest,
    file_hashes: BTreeMap<String, String>,
    components: BTreeMap<String, Component>,
    /// The locks that keep a cached one, and those that it is made from, from being evicted.
    leases: Vec<Arc<File>>,
}

impl Bundle {
    /// Opens the bundle in `folder`, and checks all its files but the weights, which are checked when they are read.
    pub fn open(folder: &Path) -> Result<Self> {
        let _lock = update::hold(folder)?;
        let bundle = Self::new(folder, ManifestFile::read(folder)?);
        for (name, hash) in &bundle.file_hashes {
            let contents = files::map(&folder.join(name)).with_context(|| bundle.damaged(name))?;
            ensure!(blake3::hash(&contents).to_hex().as_str() == hash, bundle.damaged(name));
        }
        Ok(bundle)
    }

    pub(super) fn new(folder: &Path, stored: ManifestFile) -> Self {
        let ManifestFile { manifest, files } = stored;
        let open = |name: &String| (name.clone(), Component::open(folder, name, &manifest));
        let components = manifest.components.keys().map(open).collect();
        Self { folder: folder.into(), manifest, file_hashes: files, components, leases: Vec::new() }
    }

    pub(super) fn into_cached(mut self) -> Self {
        let manifest_file =
            File::open(self.folder.join(names::MANIFEST)).ok().inspect(cache::mark_in_use).map(Arc::new);
        self.components.values_mut().for_each(Component::mark_cached);
        self.leases.extend(manifest_file);
        self
    }

    /// Keeps `base` in the cache for as long as this one is open, since it is found through that.
    pub fn holding(mut self, base: &Self) -> Self {
        self.leases.extend(base.leases.iter().cloned());
        self
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    pub fn component(&self, name: &str) -> Result<&Component> {
        self.components.get(name).with_context(|| format!("this model has no {name} network"))
    }

    /// A manifest without one does not pass its check.
    pub fn denoiser(&self) -> &Component {
        &self.components[DENOISER]
    }

    pub fn components(&self) -> impl Iterator<Item = &Component> {
        self.components.values()
    }

    /// The names of its configs and tokenizers.
    pub(super) fn json_files(&self) -> BTreeSet<&str> {
        let hashed = self.file_hashes.keys().map(String::as_str).filter(|name| name.ends_with(".json"));
        // Releases before 0.4.0 did not list these.
        hashed.chain([CONFIG, TOKENIZER]).filter(|name| self.folder.join(name).exists()).collect()
    }

    /// What to say when one of its files cannot be used.
    pub fn damaged(&self, file: &str) -> String {
        component::damaged(&self.folder.join(file))
    }

    /// Whether every file that its weights lie in is there.
    pub fn has_sources(&self) -> bool {
        let all_exist = |sources: Sources| sources.values().all(|path| path.exists());
        self.components().all(|component| component.sources().is_ok_and(all_exist))
    }

    /// Whether a training run may yet replace its files. A run deletes its lock when it finishes.
    pub fn is_in_training(&self) -> bool {
        self.folder.join(TRAINING).join(cache::LOCK).exists()
    }

    /// Fails if any component's weights are damaged.
    pub fn check_weights(&self) -> Result<()> {
        self.components().try_for_each(|component| component.weights().map(drop))
    }

    /// A hash that changes when the manifest or any of the bundle's files does.
    pub fn key(&self) -> Result<String> {
        let is_unhashed = |component: &&Component| !self.file_hashes.contains_key(&names::graph_file(&component.name));
        let graphs: Vec<_> =
            self.components().filter(is_unhashed).filter_map(|component| component.graph_bytes().ok()).collect();
        let described = serde_json::to_vec(&(&self.manifest, &self.file_hashes))?;
        let parts: Vec<&[u8]> = graphs.iter().map(|graph| &graph[..]).chain([&described[..]]).collect();
        Ok(cache::key(&parts))
    }
}
