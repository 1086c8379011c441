//! Tensors by name, from any number of files.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::hash::WeightsHash;
use super::mapped::MappedTensor;
use crate::files::MappedFile;

#[derive(Clone, Default)]
pub struct TensorMap {
    tensors: BTreeMap<String, MappedTensor>,
    /// The files that they lie in, each once.
    files: Vec<Arc<MappedFile>>,
}

impl TensorMap {
    pub fn insert(&mut self, name: String, tensor: MappedTensor) {
        if !self.files.iter().any(|file| Arc::ptr_eq(file, tensor.file())) {
            self.files.push(Arc::clone(tensor.file()));
        }
        self.tensors.insert(name, tensor);
    }

    pub fn remove(&mut self, name: &str) -> Option<MappedTensor> {
        self.tensors.remove(name)
    }

    pub fn get(&self, name: &str) -> Option<&MappedTensor> {
        self.tensors.get(name)
    }

    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &MappedTensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Each tensor under the name that `rename` gives it. Those that get none are left out.
    pub fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let mut renamed = Self::default();
        for (name, tensor) in self.iter() {
            if let Some(name) = rename(name) {
                renamed.insert(name, tensor.clone());
            }
        }
        renamed
    }

    pub fn files(&self) -> &[Arc<MappedFile>] {
        &self.files
    }

    /// A tensor's values as `f32`, which are none if there is no such tensor.
    pub fn values(&self, name: &str) -> Cow<'_, [f32]> {
        self.get(name).map(MappedTensor::values).unwrap_or_default()
    }

    /// [`Self::values`], converted into `scratch` if need be.
    pub fn values_in<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        self.get(name).map_or(&[], |tensor| tensor.values_in(scratch))
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        self.get(name).map_or(&[], MappedTensor::shape)
    }

    /// Takes what has been read out of the process's memory. It can still be read again.
    pub fn release(&self) {
        self.files.iter().for_each(|file| file.release());
    }

    pub fn hash(&self) -> String {
        let mut hash = WeightsHash::default();
        for (name, tensor) in self.iter() {
            hash.add(name, tensor.summary().hash);
        }
        hash.finish()
    }
}
