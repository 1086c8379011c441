//! Writes a bundle in a temporary folder. It takes its name only when it is whole.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::component_writer::{ComponentWriter, Storage};
use super::manifest::{FORMAT_VERSION, Manifest};
use super::manifest_file::ManifestFile;
use super::opened::Bundle;
use super::{names, update};
use crate::files::{self, PartialFolder};

pub struct BundleWriter {
    destination: PathBuf,
    staging: PartialFolder,
    storage: Storage,
}

impl BundleWriter {
    pub fn new(destination: &Path, storage: Storage) -> Result<Self> {
        Self::within(files::parent(destination), destination, storage)
    }

    /// Works in a temporary folder in `parent`, which is on the destination's file system.
    pub fn within(parent: &Path, destination: &Path, storage: Storage) -> Result<Self> {
        let staging = PartialFolder::new(parent).with_context(|| files::cannot_write(destination))?;
        Ok(Self { destination: destination.into(), staging, storage })
    }

    /// The temporary folder.
    pub fn folder(&self) -> &Path {
        self.staging.path()
    }

    pub fn component(&self, name: &str) -> Result<ComponentWriter> {
        ComponentWriter::new(name, self.folder(), self.storage, files::cannot_write(&self.destination))
    }

    /// Adds a config or a tokenizer, whose name must end in `.json`.
    pub fn add_file(&self, name: &str, contents: &[u8]) -> Result<()> {
        files::write_bytes(&self.folder().join(name), contents)
    }

    /// Adds from `base` all that `manifest` calls for and that has not been written here.
    pub fn keep_rest(&self, base: &Bundle, manifest: &Manifest) -> Result<()> {
        let is_missing = |file: &str| !self.folder().join(file).exists();
        for name in manifest.components.keys().filter(|name| is_missing(&names::graph_file(name))) {
            let component = base.component(name)?;
            let mut graph = component.graph()?;
            let mut writer = self.component(name)?;
            writer.add_all(&mut graph, &component.weights()?, |_, _| Ok(None))?;
            writer.finish(graph, component.info.ports.clone())?;
        }
        for name in base.json_files().into_iter().filter(|name| is_missing(name)) {
            self.add_file(name, &files::map(&base.folder().join(name))?)?;
        }
        Ok(())
    }

    /// Writes the manifest. The bundle is still under its temporary name.
    pub fn write_manifest(&self, manifest: Manifest) -> Result<Bundle> {
        let stored = self.describe(manifest)?;
        stored.write(self.folder())?;
        let bundle = Bundle::new(self.folder(), stored);
        Ok(if self.storage == Storage::Refer { bundle.into_cached() } else { bundle })
    }

    /// Deletes the weights, and the lists of the files that they lie in, which hold this machine's paths.
    pub fn remove_weights(&self, manifest: &Manifest) -> Result<()> {
        let names = manifest.components.keys().flat_map(|name| [names::weights_file(name), names::sources_file(name)]);
        for path in names.map(|name| self.folder().join(name)).filter(|path| path.exists()) {
            std::fs::remove_file(path).with_context(|| files::cannot_write(&self.destination))?;
        }
        Ok(())
    }

    /// The bundle as it would be with this manifest, whose networks can be run before the manifest is settled.
    pub fn draft(&self, manifest: Manifest) -> Result<Bundle> {
        Ok(Bundle::new(self.folder(), self.describe(manifest)?))
    }

    fn describe(&self, mut manifest: Manifest) -> Result<ManifestFile> {
        manifest.format_version = FORMAT_VERSION;
        manifest.check()?;
        Ok(ManifestFile { manifest, files: self.hash_files()? })
    }

    fn hash_files(&self) -> Result<BTreeMap<String, String>> {
        let mut hashes = BTreeMap::new();
        for entry in self.folder().read_dir()? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name.ends_with(".onnx") || name.ends_with(".json") {
                let hash = blake3::hash(&files::map(&self.folder().join(&name))?);
                hashes.insert(name, hash.to_hex().to_string());
            }
        }
        Ok(hashes)
    }

    /// Gives the bundle its name, once it has its manifest. Only an empty folder is replaced.
    pub fn finish(self) -> Result<Bundle> {
        self.staging.keep_as(&self.destination)?;
        Bundle::open(&self.destination)
    }

    /// Moves what has been written into the bundle that is already at the destination. That keeps its other
    /// components, along with what its own manifest says of them.
    pub fn update(self, mut manifest: Manifest) -> Result<()> {
        let mut replaced = ManifestFile::read(&self.destination)?;
        // An earlier release may have given the text encoder other ports.
        if !self.folder().join(names::graph_file(names::TEXT_ENCODER)).exists() {
            manifest.text = replaced.manifest.text;
        }
        for (name, info) in replaced.manifest.components {
            if !self.folder().join(names::graph_file(&name)).exists() {
                manifest.components.insert(name, info);
            }
        }
        manifest.format_version = FORMAT_VERSION;
        manifest.check()?;
        replaced.files.extend(self.hash_files()?);
        ManifestFile { manifest, files: replaced.files }.write(self.folder())?;
        update::replace(&self.destination, self.staging)
    }
}
