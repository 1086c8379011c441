//! diffusers' `model_index.json`, which names the class of a pipeline and of each of its parts.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Map, Value};

use super::config::{class_name, set_fields};
use super::lookup::Checkpoint;

/// The default one stands for a checkpoint that has none, and has no parts.
#[derive(Default)]
pub struct PipelineIndex {
    pub path: Option<PathBuf>,
    fields: Map<String, Value>,
}

impl PipelineIndex {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        Self::read(checkpoint.find("model_index.json")?)
    }

    pub fn read(path: Option<PathBuf>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        Ok(Self { fields: set_fields(&path, &[])?, path: Some(path) })
    }

    pub fn pipeline_class(&self) -> Option<&str> {
        class_name(&self.fields)
    }

    /// A part is listed as its library and its class, which are null if it is absent.
    pub fn has(&self, part: &str) -> bool {
        self.fields.get(part).is_some_and(|listed| !listed[0].is_null())
    }

    /// One of the pipeline's own settings.
    pub fn setting(&self, name: &str) -> Option<&Value> {
        self.fields.get(name)
    }

    pub fn class_of(&self, part: &str) -> Option<&str> {
        self.fields.get(part)?[1].as_str()
    }
}
