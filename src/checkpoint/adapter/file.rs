//! An adapter's file, before it has met a model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::config::AdapterConfig;
use super::keys::{self, Key, LayerKey, PEFT_PREFIX};
use super::kind::{self, Kind};
use super::layer::Layer;
use super::write::HASH_FIELD;
use crate::bundle::cache;
use crate::checkpoint::TensorFile;
use crate::files::{self, checksum};
use crate::tensor::all_finite;

/// The name of PEFT's tensors, less the extension.
const PEFT_STEM: &str = "adapter_model";
/// What the keys of the textual inversions that come within an adapter start with.
const EMBEDDING_PREFIX: &str = "bundle_emb.";
pub const PEFT_CONFIG: &str = "adapter_config.json";

/// The tensors, and PEFT's settings if they lie beside them.
pub struct AdapterFile {
    pub path: PathBuf,
    pub kind: Kind,
    /// Whether PEFT itself saved it, which leaves its scale to another file.
    pub needs_config: bool,
    file: TensorFile,
    peft_config: Option<Map<String, Value>>,
}

/// Whether a file has the name that PEFT gives an adapter's tensors.
pub fn has_peft_name(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == PEFT_STEM)
}

impl AdapterFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = TensorFile::open(path)?;
        let kind = Kind::of(&file).with_context(|| kind::explain_other(&file))?;
        let needs_config = has_peft_name(path) || file.keys().any(|key| key.starts_with(PEFT_PREFIX));
        let config_path = path.with_file_name(PEFT_CONFIG);
        let peft_config = (needs_config && config_path.exists()).then(|| files::read_json(&config_path)).transpose()?;
        Ok(Self { path: path.into(), kind, needs_config, file, peft_config })
    }

    /// What changes when the adapter does. Tables are stored under it, so it must stay the same from release to release.
    pub fn key(&self) -> Result<String> {
        let checksums: Vec<u8> = self.file.files().iter().flat_map(|file| checksum::fast(file)).collect();
        Ok(cache::key(&[&checksums, &serde_json::to_vec(&self.peft_config)?]))
    }

    /// The settings for one component. diffusers stores each one's in the metadata, after that component's prefix.
    pub fn config(&self, component: &str) -> Result<Option<AdapterConfig>> {
        let Some(text) = self.file.metadata("lora_adapter_metadata") else {
            let config = self.peft_config.clone().map(AdapterConfig::parse).transpose();
            return config.with_context(|| format!("cannot use its {PEFT_CONFIG}"));
        };
        let stored: Map<String, Value> = serde_json::from_str(text).context("its metadata is not JSON")?;
        let prefix = keys::diffusers_prefix(component);
        let fields: Map<String, Value> = stored
            .into_iter()
            .map(|(name, value)| (name.strip_prefix(prefix).unwrap_or(&name).into(), value))
            .collect();
        fields.contains_key("lora_alpha").then(|| AdapterConfig::parse(fields)).transpose()
    }

    /// The name of a textual inversion that comes with it.
    pub fn embedding_name(&self) -> Option<&str> {
        self.file.keys().find_map(|key| key.strip_prefix(EMBEDDING_PREFIX)?.split('.').next())
    }

    /// All its tensors, which are checked, by their layer.
    pub fn layers(&self) -> Result<BTreeMap<LayerKey, Layer>> {
        let tensors = self.file.tensors(|key| (!key.starts_with(EMBEDDING_PREFIX)).then(|| key.into()))?;
        ensure!(
            self.file.metadata(HASH_FIELD).is_none_or(|stored| stored == tensors.hash()),
            "it is damaged: its tensors do not have the hash in its metadata; copy it again"
        );
        let mut layers = BTreeMap::new();
        let mut scratch = Vec::new();
        for (text, tensor) in tensors.iter() {
            let Key { layer, name, part } = Key::parse(text).with_context(|| kind::unknown_key(text))?;
            ensure!(
                all_finite(tensor.values_in(&mut scratch)),
                "its tensor `{text}` holds NaN or infinity; it is damaged or its training diverged, so use another adapter"
            );
            let layer = layers.entry(layer).or_insert_with(|| Layer { name, parts: BTreeMap::new() });
            let is_new = layer.parts.insert(part, tensor.clone()).is_none();
            ensure!(is_new, "it has `{text}` under two names, so it may hold two adapters; save each on its own");
        }
        Ok(layers)
    }

    /// Takes what has been read out of the process's memory.
    pub fn release(&self) {
        self.file.files().iter().for_each(|file| file.release());
    }
}
