//! One of a bundle's networks: a graph and its weights.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};
use prost::Message;
use tract_onnx::pb::{ModelProto, TensorProto};

use super::cache::{self, Damaged};
use super::manifest::{ComponentInfo, Manifest};
use super::preset::OnlyPacked;
use super::{names, onnx, stored_weights};
use crate::files::{self, FileStamp, MappedFile};
use crate::tensor::{MappedTensor, TensorMap};

/// The files outside a cached bundle, by the `location` that its graph gives them.
pub type Sources = BTreeMap<String, PathBuf>;

#[derive(Clone, Debug)]
pub struct Component {
    pub folder: PathBuf,
    pub name: String,
    pub info: ComponentInfo,
    /// These three are what the manifest says of the whole model.
    model_name: String,
    pub only_packed: Option<OnlyPacked>,
    pub is_of_large_model: bool,
    /// Whether it was made for the cache, and so can be made again.
    is_cached: bool,
    files: Arc<OpenFiles>,
}

/// The files as they were when the manifest was read, whatever training puts in their place.
#[derive(Debug)]
struct OpenFiles {
    graph: Option<File>,
    /// A packed bundle runs without it.
    weights: Option<File>,
    /// Opened with a cached bundle and then kept, so that a run goes on if they are moved or deleted.
    sources: OnceLock<Vec<OpenSource>>,
    /// The stamps that the weights' files had when they were last found to have the manifest's hash.
    verified: Mutex<Option<Vec<FileStamp>>>,
}

#[derive(Debug)]
struct OpenSource {
    location: String,
    path: PathBuf,
    file: File,
}

/// What to say when one of a bundle's files cannot be used.
pub fn damaged(path: &Path) -> String {
    format!("{} is missing or damaged; copy or export the bundle again", path.display())
}

impl Component {
    pub(super) fn open(folder: &Path, name: &str, manifest: &Manifest) -> Self {
        let files = OpenFiles {
            graph: File::open(folder.join(names::graph_file(name))).ok(),
            weights: File::open(folder.join(names::weights_file(name))).ok(),
            sources: OnceLock::new(),
            verified: Mutex::default(),
        };
        Self {
            folder: folder.into(),
            name: name.into(),
            info: manifest.components[name].clone(),
            model_name: manifest.name.clone(),
            only_packed: manifest.only_packed.clone(),
            is_of_large_model: manifest.is_large(),
            is_cached: false,
            files: files.into(),
        }
    }

    /// Records that it can be made again, and opens its sources.
    pub(super) fn mark_cached(&mut self) {
        self.is_cached = true;
        // Without its sources it may still run from its packs.
        let _ = self.open_sources();
    }

    /// What the cache lists its packs under.
    pub fn owner(&self) -> String {
        let own_folder = self.folder.canonicalize().ok().filter(|_| !self.is_cached);
        own_folder.map_or(self.model_name.clone(), |folder| folder.to_string_lossy().into())
    }

    pub fn graph_path(&self) -> PathBuf {
        self.folder.join(names::graph_file(&self.name))
    }

    fn weights_path(&self) -> PathBuf {
        self.folder.join(names::weights_file(&self.name))
    }

    fn sources_path(&self) -> PathBuf {
        self.folder.join(names::sources_file(&self.name))
    }

    /// Whether all its weights lie in its own folder.
    pub fn is_self_contained(&self) -> bool {
        !self.sources_path().exists()
    }

    /// The files outside its folder that its weights lie in.
    pub fn sources(&self) -> Result<Sources> {
        if self.is_self_contained() {
            return Ok(Sources::new());
        }
        files::parse(files::read_json(&self.sources_path())?)
    }

    /// What to say when its graph cannot be used.
    pub fn damaged_graph(&self) -> String {
        damaged(&self.graph_path())
    }

    fn damaged_weights(&self) -> String {
        if self.is_self_contained() {
            return damaged(&self.weights_path());
        }
        let list = self.sources_path();
        format!("a file that {} names is missing or has changed; load its checkpoint instead", list.display())
    }

    /// Says of an error which file is at fault, in the form that has a cached bundle made again.
    fn blame(&self, message: String, error: anyhow::Error) -> anyhow::Error {
        if self.is_cached {
            error.context(Damaged { folder: self.folder.clone(), message })
        } else {
            error.context(message)
        }
    }

    /// Fails if training has replaced the files, for a runtime that has opened them by their names.
    pub fn check_unchanged(&self) -> Result<()> {
        for (file, path) in [(&self.files.graph, self.graph_path()), (&self.files.weights, self.weights_path())] {
            let Some(file) = file else { continue };
            let stamp = FileStamp::of(&file.metadata()?);
            let is_same = path.metadata().is_ok_and(|metadata| FileStamp::of(&metadata) == stamp);
            ensure!(is_same, "{} was replaced after it was opened; load it again", self.folder.display());
        }
        Ok(())
    }

    pub fn graph_bytes(&self) -> Result<MappedFile> {
        let path = self.graph_path();
        map_opened(self.files.graph.as_ref(), &path).map_err(|error| self.blame(self.damaged_graph(), error))
    }

    /// The graph as other runtimes read it, with each weight in its stored type.
    pub fn stored_graph(&self) -> Result<ModelProto> {
        let model = ModelProto::decode(&*self.graph_bytes()?).ok();
        let is_sound = |model: &ModelProto| model.graph.as_ref().is_some_and(|graph| !onnx::has_nested_external(graph));
        model.filter(is_sound).with_context(|| self.damaged_graph())
    }

    /// The graph as if all its weights were `f32`. Their values are in [`Self::weights`].
    pub fn graph(&self) -> Result<ModelProto> {
        let mut model = self.stored_graph()?;
        stored_weights::remove_casts(model.graph.get_or_insert_default());
        Ok(model)
    }

    /// The weights. They are checked against the manifest's hash on the first call, and when their files have changed.
    pub fn weights(&self) -> Result<TensorMap> {
        ensure!(
            self.only_packed.is_none() || self.files.weights.is_some(),
            "{} has no weights but its packs; for this, use the model that it was exported from",
            self.folder.display()
        );
        let initializers = self.stored_graph()?.graph.unwrap_or_default().initializer;
        // A stranger's bundle must not have us read files from elsewhere.
        ensure!(
            self.is_self_contained() || self.is_cached || cache::holds(&self.folder),
            "{} was taken from the cache, where it referred to its checkpoint's files; export that checkpoint instead",
            self.folder.display()
        );
        let weights = self.map_weights(&initializers).and_then(|weights| self.verify(weights));
        weights.map_err(|error| self.blame(self.damaged_weights(), error))
    }

    fn map_weights(&self, initializers: &[TensorProto]) -> Result<TensorMap> {
        let own = map_opened(self.files.weights.as_ref(), &self.weights_path())?;
        let mut mapped = BTreeMap::from([(names::weights_file(&self.name), Arc::new(own))]);
        for source in self.open_sources()? {
            mapped.insert(source.location.clone(), Arc::new(MappedFile::new(&source.file, &source.path)?));
        }
        let mut weights = TensorMap::default();
        for tensor in initializers.iter().filter(|tensor| onnx::is_external(tensor)) {
            let shape = onnx::shape(tensor)?;
            let locate = || {
                let file = mapped.get(onnx::external_field(tensor, "location")?)?;
                let offset = onnx::external_field(tensor, "offset")?.parse().ok()?;
                MappedTensor::with_layout(file, offset, onnx::layout(tensor)?, shape)
            };
            let located = locate().with_context(|| format!("tensor `{}` does not lie within its file", tensor.name))?;
            weights.insert(stored_weights::weight_name(tensor).into(), located);
        }
        Ok(weights)
    }

    fn open_sources(&self) -> Result<&[OpenSource]> {
        if let Some(opened) = self.files.sources.get() {
            return Ok(opened);
        }
        let mut opened = Vec::new();
        for (location, path) in self.sources()? {
            opened.push(OpenSource { location, file: files::open(&path)?, path });
        }
        Ok(self.files.sources.get_or_init(|| opened))
    }

    fn verify(&self, weights: TensorMap) -> Result<TensorMap> {
        let stamps = Some(weights.files().iter().map(|file| file.stamp()).collect());
        let mut verified = self.files.verified.lock().unwrap_or_else(PoisonError::into_inner);
        if *verified != stamps {
            ensure!(weights.hash() == self.info.weights_hash, "the weights differ from the manifest's hash");
            *verified = stamps;
        }
        Ok(weights)
    }
}

fn map_opened(file: Option<&File>, path: &Path) -> Result<MappedFile> {
    match file {
        Some(file) => MappedFile::new(file, path),
        // Trying again gives the system's own reason.
        None => files::map(path),
    }
}
