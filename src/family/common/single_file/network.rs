//! One network of a single file, and the questions that its config is inferred from.

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::checkpoint::TensorFile;
use crate::checkpoint::config::fields_of;
use crate::export::NamedTensors;
use crate::tensor::TensorMap;

pub struct Network {
    /// As its `config.json` would have it.
    pub config: Map<String, Value>,
    pub tensors: NamedTensors,
}

impl Network {
    pub(super) fn new(file: &TensorFile, config: Value, tensors: TensorMap) -> Self {
        Self { config: fields_of(config), tensors: NamedTensors::new(file.path(), tensors, "the rest of the file") }
    }
}

/// The first of these prefixes that a key of the file has, followed by `start`.
pub fn find_prefix<'a>(file: &TensorFile, prefixes: &[&'a str], start: &str) -> Option<&'a str> {
    let has = |prefix: &&str| file.keys().any(|key| key.strip_prefix(prefix).is_some_and(|key| key.starts_with(start)));
    prefixes.iter().copied().find(has)
}

/// The shapes of a network's layers, by the names of their modules.
#[derive(Clone, Copy)]
pub struct Layers<'a>(pub &'a TensorMap);

impl Layers<'_> {
    pub fn shape(&self, module: &str) -> &[usize] {
        self.0.shape(&format!("{module}.weight"))
    }

    pub fn has(self, module: &str) -> bool {
        !self.shape(module).is_empty()
    }

    pub fn outputs(self, module: &str) -> Result<usize> {
        self.axis(module, 0)
    }

    pub fn inputs(self, module: &str) -> Result<usize> {
        self.axis(module, 1)
    }

    fn axis(self, module: &str, axis: usize) -> Result<usize> {
        let size = self.shape(module).get(axis).copied();
        size.with_context(|| format!("it has no weights for the layer `{module}`; fetch the model again"))
    }

    /// The length of a list of modules. `module` names one layer of the member with a given number.
    pub fn count(self, module: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|&number| self.has(&module(number))).count()
    }
}
