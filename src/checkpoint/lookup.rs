//! A checkpoint's files by name, wherever they come from.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::tensor_file::TensorFile;

/// Finds a file by its name within a checkpoint, and may download it.
pub type Lookup = Box<dyn Fn(&str) -> Result<Option<PathBuf>>>;

/// It remembers its answers. So a family can ask again for free, and the files that it has asked for are the ones
/// whose changes count.
pub struct Checkpoint {
    /// What messages call it.
    name: String,
    kind: Kind,
    lookup: Lookup,
    answers: RefCell<BTreeMap<String, Option<PathBuf>>>,
    used: RefCell<Vec<PathBuf>>,
    tensors: OnceCell<TensorFile>,
    /// Whether it lacks a file that nearly every checkpoint has.
    pub(super) lacks_usual: Cell<bool>,
    /// The files that it lacks, and that few checkpoints have.
    pub(super) lacking_rare: RefCell<Vec<String>>,
}

enum Kind {
    File(PathBuf),
    Folder,
    Hub,
}

impl Checkpoint {
    fn new(name: String, kind: Kind, lookup: Lookup) -> Self {
        Self {
            name,
            kind,
            lookup,
            answers: RefCell::default(),
            used: RefCell::default(),
            tensors: OnceCell::new(),
            lacks_usual: Cell::new(false),
            lacking_rare: RefCell::default(),
        }
    }

    pub(super) fn in_file(path: &Path) -> Self {
        let checkpoint = Self::new(path.display().to_string(), Kind::File(path.into()), Box::new(|_| Ok(None)));
        checkpoint.depend_on([path.into()]);
        checkpoint
    }

    pub(super) fn in_folder(folder: &Path) -> Self {
        let root = folder.to_owned();
        let lookup = move |file: &str| Ok(Some(root.join(file)).filter(|path| path.is_file()));
        Self::new(folder.display().to_string(), Kind::Folder, Box::new(lookup))
    }

    pub(super) fn on_hub(id: &str, lookup: Lookup) -> Self {
        Self::new(id.into(), Kind::Hub, lookup)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its path, if it is one file and not a folder of them.
    pub fn single_file(&self) -> Option<&Path> {
        if let Kind::File(path) = &self.kind { Some(path) } else { None }
    }

    /// Its tensors, if it is one file.
    pub fn tensor_file(&self) -> Result<Option<&TensorFile>> {
        if let Some(path) = self.single_file()
            && self.tensors.get().is_none()
        {
            let _ = self.tensors.set(TensorFile::open(path)?);
        }
        Ok(self.tensors.get())
    }

    pub fn is_on_hub(&self) -> bool {
        matches!(self.kind, Kind::Hub)
    }

    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        if let Some(answer) = self.answers.borrow().get(file) {
            return Ok(answer.clone());
        }
        let answer = (self.lookup)(file)?;
        self.answers.borrow_mut().insert(file.into(), answer.clone());
        self.depend_on(answer.clone());
        Ok(answer)
    }

    pub fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("{} has no {file}; fetch the whole model again", self.name))
    }

    pub fn find_first(&self, files: &[impl AsRef<str>]) -> Result<Option<PathBuf>> {
        files.iter().find_map(|file| self.find(file.as_ref()).transpose()).transpose()
    }

    /// [`Self::find_first`], for what is optional but nearly always there. If the hub's cache lacks it, a download
    /// has probably been cut, so the model is not used until the hub has been asked.
    pub fn find_usual(&self, files: &[impl AsRef<str>]) -> Result<Option<PathBuf>> {
        let found = self.find_first(files)?;
        self.lacks_usual.set(self.lacks_usual.get() || found.is_none());
        Ok(found)
    }

    /// [`Self::find`], for what few checkpoints have. If the hub's cache knows nothing of it, the hub is asked, but
    /// need not answer.
    pub fn find_rare(&self, file: &str) -> Result<Option<PathBuf>> {
        let found = self.find(file)?;
        if found.is_none() {
            self.lacking_rare.borrow_mut().push(file.into());
        }
        Ok(found)
    }

    /// Notes files that are read though they were not found by name.
    pub fn depend_on(&self, files: impl IntoIterator<Item = PathBuf>) {
        self.used.borrow_mut().extend(files);
    }

    /// What changes when any of the files that have been found does.
    pub fn identity(&self) -> Result<String> {
        let describe = |file: &PathBuf| {
            let metadata = file.metadata()?;
            Ok(format!("\0{:?} {} {:?}", file.canonicalize()?, metadata.len(), metadata.modified()?))
        };
        self.used.borrow().iter().map(describe).collect()
    }
}
