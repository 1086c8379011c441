//! Merging LoRA adapters into a bundle's weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::head;
use crate::bundle::names::DENOISER;
use crate::bundle::{Assumption, Bundle, BundleWriter, Component, Manifest};
use crate::checkpoint::adapter::{AdapterFile, Layer, LayerKey};
use crate::error::{Field, Message, message};

/// A LoRA adapter, and how much of it to apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Adapter {
    /// Its file, or the folder that PEFT or diffusers saved it in.
    pub path: PathBuf,
    /// What its change is multiplied by.
    #[serde(default = "full_strength")]
    pub strength: f32,
}

fn full_strength() -> f32 {
    1.0
}

impl Adapter {
    /// At a strength of 1.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), strength: full_strength() }
    }

    /// The same adapter at another strength.
    pub fn with_strength(self, strength: f32) -> Self {
        Self { strength, ..self }
    }
}

struct OpenAdapter {
    file: AdapterFile,
    strength: f32,
    /// What to say when it cannot be used.
    failure: Message,
}

/// Adapters whose changes are added one after another.
pub struct AdapterStack(Vec<OpenAdapter>);

/// An adapter's layers that have not been merged yet.
type Pending = BTreeMap<LayerKey, Layer>;

impl AdapterStack {
    /// `field` is where the caller named them.
    pub fn open(adapters: &[Adapter], field: Field) -> Result<Self> {
        let open = |adapter: &Adapter| {
            let failure = message!("cannot apply ", field, " ", adapter.path.display());
            let file = AdapterFile::open(&adapter.path).context(failure.clone())?;
            Ok(OpenAdapter { file, strength: adapter.strength, failure })
        };
        adapters.iter().map(open).collect::<Result<_>>().map(Self)
    }

    /// What changes when an adapter or its strength does.
    pub fn key(&self) -> Result<String> {
        self.0.iter().map(|adapter| Ok(format!("{}x{} ", adapter.file.key()?, adapter.strength))).collect()
    }

    /// Writes those of `base`'s components that the adapters change.
    pub fn merge(&self, base: &Bundle, writer: &BundleWriter) -> Result<Manifest> {
        let layers_of = |adapter: &OpenAdapter| adapter.file.layers().context(adapter.failure.clone());
        let mut pending: Vec<Pending> = self.0.iter().map(layers_of).collect::<Result<_>>()?;
        let mut manifest = base.manifest().clone();
        for component in base.components() {
            if pending.iter().any(|layers| adapts(layers, component)) {
                self.merge_component(component, &mut pending, &mut manifest, writer)?;
            }
        }
        for (adapter, layers) in self.0.iter().zip(pending) {
            if let Some(LayerKey { component, layer }) = layers.into_keys().next() {
                let error = anyhow!(
                    "it adapts `{layer}` of the {component} network, which this model lacks; use the model that it was trained on"
                );
                return Err(error.context(adapter.failure.clone()));
            }
        }
        Ok(manifest)
    }

    fn merge_component(
        &self,
        component: &Component,
        pending: &mut [Pending],
        manifest: &mut Manifest,
        writer: &BundleWriter,
    ) -> Result<()> {
        let mut configs = Vec::new();
        for (adapter, layers) in self.0.iter().zip(&*pending) {
            let config = adapter.file.config(&component.name).context(adapter.failure.clone())?;
            let is_scale_unknown = adapts(layers, component) && adapter.file.needs_config && config.is_none();
            if is_scale_unknown && !manifest.assumed.contains(&Assumption::AdapterScale) {
                manifest.assumed.push(Assumption::AdapterScale);
            }
            configs.push(config);
        }
        let mut model = component.graph()?;
        let mut ports = component.info.ports.clone();
        if component.name == DENOISER {
            head::remove(&std::mem::take(&mut manifest.variance_heads), &mut model, &mut ports);
        }
        let mut merged = writer.component(&component.name)?;
        merged.add_all(&mut model, &component.weights()?, |name, tensor| {
            let key = LayerKey::of_tensor(&component.name, name);
            let mut changed: Option<Vec<f32>> = None;
            for ((adapter, layers), config) in self.0.iter().zip(&mut *pending).zip(&configs) {
                let Some(layer) = layers.remove(&key) else { continue };
                let values = changed.get_or_insert_with(|| tensor.values().into_owned());
                let result = layer.merge_into(values, tensor.shape(), config.as_ref(), adapter.strength);
                result.context(adapter.failure.clone())?;
            }
            Ok(changed.map(Into::into))
        })?;
        manifest.set_component(merged.finish(model, ports)?);
        Ok(())
    }
}

fn adapts(layers: &Pending, component: &Component) -> bool {
    layers.keys().any(|key| key.component == component.name)
}
