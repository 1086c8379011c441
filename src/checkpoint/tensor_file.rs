//! A file of tensors in any format, or the shards of one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};

use super::formats::{self, Listed};
use crate::files::{self, MappedFile};
use crate::tensor::TensorMap;

/// Opening one reads its headers alone, so it is quick however large the file is.
pub struct TensorFile {
    /// There is at least one.
    shards: Vec<Arc<MappedFile>>,
    entries: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
}

struct Entry {
    shard: usize,
    listed: Listed,
}

impl TensorFile {
    /// The format is told by the contents, since an extension such as `.bin` or `.pt` is put on any of them.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_shards(&[path.into()])
    }

    /// Several files as one. No two may hold the same key.
    pub fn open_shards(paths: &[PathBuf]) -> Result<Self> {
        ensure!(!paths.is_empty(), "there are no files of weights to read");
        let mut opened = Self { shards: Vec::new(), entries: BTreeMap::new(), metadata: BTreeMap::new() };
        for (shard, path) in paths.iter().enumerate() {
            let file = Arc::new(files::map(path)?);
            let header = formats::read_header(&file)?;
            for (key, listed) in header.tensors {
                if let Some(earlier) = opened.entries.get(&key) {
                    bail!(
                        "{} and {} both hold a tensor `{key}`, so they are not shards of one model; fetch the whole model again",
                        paths[earlier.shard].display(),
                        path.display()
                    );
                }
                opened.entries.insert(key, Entry { shard, listed });
            }
            opened.metadata.extend(header.metadata);
            opened.shards.push(file);
        }
        Ok(opened)
    }

    /// The file's path, or the first shard's.
    pub fn path(&self) -> &Path {
        self.shards[0].path()
    }

    pub fn files(&self) -> &[Arc<MappedFile>] {
        &self.shards
    }

    /// In order of name.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// In PyTorch's order, with the slowest axis first, whatever the format's own is.
    pub fn shape(&self, key: &str) -> Option<&[usize]> {
        Some(&self.entries.get(key)?.listed.shape)
    }

    pub fn metadata(&self, field: &str) -> Option<&str> {
        self.metadata.get(field).map(String::as_str)
    }

    /// Its tensors, each under the name that `rename` gives its key. Those that get none are left out, and may be of
    /// any type.
    pub fn tensors(&self, rename: impl Fn(&str) -> Option<String>) -> Result<TensorMap> {
        let mut tensors = TensorMap::default();
        for (key, entry) in &self.entries {
            let Some(name) = rename(key) else { continue };
            let path = self.shards[entry.shard].path().display();
            let tensor = entry.listed.tensor.clone().map_err(|reason| anyhow!("tensor `{key}` in {path} {reason}"))?;
            tensors.insert(name, tensor);
        }
        Ok(tensors)
    }
}
