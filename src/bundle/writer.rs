//! Writes a bundle one tensor at a time. It takes its name only when it is whole.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use prost::Message;
use tract_onnx::pb::{ModelProto, TensorProto};

use super::manifest::StoredManifest;
use super::weights::WeightsHash;
use super::{Bundle, CONFIG, MANIFEST, Manifest, Role, TOKENIZER, Weights, checksum, files, onnx, update};

/// Each tensor starts on a cache line.
const ALIGNMENT: usize = 64;

pub struct BundleWriter {
    destination: PathBuf,
    staging: files::PartialFolder,
}

pub struct NetworkWriter {
    role: Role,
    folder: PathBuf,
    weights: File,
    offset: usize,
    parameters: usize,
    hash: WeightsHash,
    /// What to say when a write fails.
    failure: String,
}

/// What a manifest says about a network that was written.
pub struct Written {
    pub hash: String,
    pub parameters: usize,
}

impl BundleWriter {
    pub fn new(destination: &Path) -> Result<Self> {
        Self::within(files::parent(destination), destination)
    }

    /// Works in a temporary folder in `parent`, which is on the destination's file system.
    pub fn within(parent: &Path, destination: &Path) -> Result<Self> {
        let staging = files::PartialFolder::new(parent).with_context(|| files::cannot_write(destination))?;
        Ok(Self { destination: destination.into(), staging })
    }

    pub fn folder(&self) -> &Path {
        self.staging.path()
    }

    pub fn network(&self, role: Role) -> Result<NetworkWriter> {
        let failure = files::cannot_write(&self.destination);
        let weights = File::create(self.folder().join(role.weights_file())).with_context(|| failure.clone())?;
        Ok(NetworkWriter {
            role,
            folder: self.folder().into(),
            weights,
            offset: 0,
            parameters: 0,
            hash: WeightsHash::default(),
            failure,
        })
    }

    pub fn copy_file(&self, from: &Path, name: &str) -> Result<()> {
        self.copy_open(&files::open(from)?, name)
    }

    fn copy_open(&self, mut source: &File, name: &str) -> Result<()> {
        let mut copied = || {
            let mut copy = File::create(self.folder().join(name))?;
            source.rewind().and_then(|()| std::io::copy(&mut source, &mut copy)).and_then(|_| copy.sync_all())
        };
        copied().with_context(|| files::cannot_write(&self.destination))
    }

    /// Copies those of another bundle's networks and descriptions that have not been written here.
    pub fn copy_rest(&self, from: &Bundle) -> Result<()> {
        self.rest(from, from.manifest()).try_for_each(|name| {
            match from.networks().find_map(|network| network.opened(&name)) {
                Some(file) => self.copy_open(file, &name),
                None => self.copy_file(&from.folder().join(&name), &name),
            }
        })
    }

    /// Likewise for a bundle in the cache, which takes no room for them where the disk has links.
    pub fn link_rest(&self, from: &Bundle, manifest: &Manifest) -> Result<()> {
        // A link would pass damage on to the new bundle, where making that again would not mend it.
        let mut linked = from.networks().filter(|network| !self.folder().join(network.role.weights_file()).exists());
        linked.try_for_each(|network| network.weights().map(drop))?;
        self.rest(from, manifest).try_for_each(|name| {
            let file = from.folder().join(&name);
            file.canonicalize()
                .and_then(|file| std::fs::hard_link(file, self.folder().join(&name)))
                .or_else(|_| self.copy_file(&file, &name))
        })
    }

    fn rest(&self, from: &Bundle, manifest: &Manifest) -> impl Iterator<Item = String> {
        let networks = manifest.hashes().flat_map(|(role, _)| [role.graph_file(), role.weights_file()]);
        let described =
            [CONFIG, TOKENIZER].map(String::from).into_iter().filter(|name| from.folder().join(name).exists());
        networks.chain(described).filter(|name| !self.folder().join(name).exists())
    }

    /// Writes the manifest. The bundle is still under its temporary name.
    pub fn describe(&self, mut manifest: Manifest) -> Result<Bundle> {
        manifest.format_version = manifest.oldest_format();
        manifest.check()?;
        let stored = StoredManifest { files: self.file_hashes(&manifest)?, manifest };
        let text = serde_json::to_string_pretty(&checksum::seal(&stored)?)?;
        files::write_whole(&self.folder().join(MANIFEST), |file| Ok(writeln!(file, "{text}")?))?;
        Ok(Bundle::described(self.folder(), stored))
    }

    /// The hashes of the files that are here. Those that an update leaves in place keep theirs.
    fn file_hashes(&self, manifest: &Manifest) -> Result<BTreeMap<String, String>> {
        let replaced = self.destination.join(MANIFEST);
        let mut hashes = StoredManifest::read(&replaced).map(|stored| stored.files).unwrap_or_default();
        for name in manifest.hashed_files().filter(|name| self.folder().join(name).exists()) {
            let hash = blake3::hash(&files::map(&self.folder().join(&name))?);
            hashes.insert(name, hash.to_hex().to_string());
        }
        Ok(hashes)
    }

    /// Gives the described bundle its name. Only an empty folder is replaced.
    pub fn finish(self) -> Result<Bundle> {
        self.staging.keep_as(&self.destination)?;
        Bundle::open(&self.destination)
    }

    /// Moves the files into the bundle that is already at the destination.
    pub fn update(self) -> Result<()> {
        update::replace(&self.destination, self.staging)
    }
}

impl NetworkWriter {
    /// Stores a tensor, and returns the initialiser that refers to it.
    pub fn add(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Result<TensorProto> {
        if !values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            let value = values.iter().find(|value| !value.is_finite()).unwrap_or(&f32::NAN);
            bail!(
                "tensor `{name}` holds {value}; the weights are damaged or their training diverged, so use another checkpoint"
            );
        }
        let tensor = onnx::external_tensor(name, shape, &self.role.weights_file(), self.offset);
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let padding = &[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()];
        self.weights
            .write_all(bytes)
            .and_then(|()| self.weights.write_all(padding))
            .with_context(|| self.failure.clone())?;
        self.offset += bytes.len() + padding.len();
        self.parameters += values.len();
        self.hash.add(name, values);
        Ok(tensor)
    }

    /// Stores each of a model's external tensors, as `change` leaves its values, given its name and shape.
    pub fn add_all<'a>(
        &mut self,
        model: &mut ModelProto,
        weights: &'a Weights,
        mut change: impl FnMut(&str, &[usize], &mut Cow<'a, [f32]>) -> Result<()>,
    ) -> Result<()> {
        for tensor in
            model.graph.get_or_insert_default().initializer.iter_mut().filter(|tensor| onnx::is_external(tensor))
        {
            let (shape, mut values) = (weights.shape(&tensor.name), Cow::Borrowed(weights.values(&tensor.name)));
            change(&tensor.name, shape, &mut values)?;
            *tensor = self.add(&tensor.name, shape, &values)?;
            weights.release();
        }
        Ok(())
    }

    /// Writes the graph whose tensors these are.
    pub fn finish(self, model: &ModelProto) -> Result<Written> {
        self.weights.sync_all().with_context(|| self.failure.clone())?;
        files::write_whole(&self.folder.join(self.role.graph_file()), |file| {
            Ok(file.write_all(&model.encode_to_vec())?)
        })?;
        Ok(Written { hash: self.hash.finish(), parameters: self.parameters })
    }
}
