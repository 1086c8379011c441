//! LoRA adapters (Hu et al. 2022) as safetensors: reading anyone's, and writing ours.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};
use serde_json::{Map, Value};

use super::adapter_config::AdapterConfig;
use super::safetensors::{self, Entry, SafetensorsFile};
use crate::bundle::names::{DENOISER, TEXT_ENCODER};
use crate::bundle::{Manifest, cache};
use crate::files;
use crate::tensor::{DType, MappedTensor, WeightsHash};

const PEFT_TENSORS: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
/// What PEFT puts before every layer's name.
const PEFT_PREFIX: &str = "base_model.model.";
const DIFFUSERS_TENSORS: &str = "pytorch_lora_weights.safetensors";
/// The field of our own files' metadata that holds the hash of their tensors.
const HASH_FIELD: &str = "fewstep_tensors_hash";

// What follows a layer's name in PEFT's, diffusers' and kohya's files. We write the first.
const DOWN_ENDINGS: [&str; 4] =
    [".lora_A.weight", ".lora.down.weight", ".lora_down.weight", ".lora_linear_layer.down.weight"];
const UP_ENDINGS: [&str; 4] = [".lora_B.weight", ".lora.up.weight", ".lora_up.weight", ".lora_linear_layer.up.weight"];
const ALPHA_ENDING: &str = ".alpha";

/// What comes before a layer's name, and the component that it stands for.
const PREFIXES: [(&str, &str); 4] =
    [("text_encoder.", TEXT_ENCODER), ("lora_te_", TEXT_ENCODER), ("unet.", DENOISER), ("lora_unet_", DENOISER)];

/// The two row-major factors of a change to a layer's `[outputs][inputs]` weights.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    /// `[rank][inputs]`.
    pub down: &'a [f32],
    /// `[outputs][rank]`.
    pub up: &'a [f32],
    pub rank: usize,
}

impl Factors<'_> {
    /// Adds `scale · up · down` to `weights`.
    pub fn merge_into(self, weights: &mut [f32], scale: f32) -> Result<()> {
        let outputs = self.up.len() / self.rank;
        let inputs = self.down.len() / self.rank;
        let up = ArrayView2::from_shape((outputs, self.rank), self.up)?;
        let down = ArrayView2::from_shape((self.rank, inputs), self.down)?;
        general_mat_mul(scale, &up, &down, 1.0, &mut ArrayViewMut2::from_shape((outputs, inputs), weights)?);
        Ok(())
    }
}

/// A layer of the denoiser that has been adapted.
pub struct TrainedLayer<'a> {
    /// The name of its weights, and their shape in the checkpoint.
    pub tensor: &'a str,
    pub shape: Vec<usize>,
    pub factors: Factors<'a>,
}

pub fn write<'a>(path: &Path, base: &Manifest, layers: impl Iterator<Item = TrainedLayer<'a>>) -> Result<()> {
    let mut entries = Vec::new();
    let mut hash = WeightsHash::default();
    for TrainedLayer { tensor, shape, factors } in layers {
        let mut add = |ending: &str, shape: Vec<usize>, values: &'a [f32]| {
            let key = format!("unet.{}{ending}", layer_of(tensor));
            hash.add_values(&key, values);
            entries.push(Entry { key, dtype: DType::F32, shape, bytes: bytemuck::cast_slice(values) });
        };
        // A convolution's kernel is in the first factor, so the second is 1x1.
        let unit_kernel = vec![1; shape.len() - 2];
        add(DOWN_ENDINGS[0], [&[factors.rank], &shape[1..]].concat(), factors.down);
        add(UP_ENDINGS[0], [&[shape[0], factors.rank], &unit_kernel[..]].concat(), factors.up);
    }
    let hash = hash.finish();
    let metadata = [
        ("format_version", "1"),
        ("base_model", &base.name),
        ("base_weights_hash", &base.weights_hash),
        (HASH_FIELD, &hash),
    ];
    safetensors::write(path, entries, &metadata)
}

fn layer_of(tensor: &str) -> &str {
    tensor.strip_suffix(".weight").unwrap_or(tensor)
}

/// A layer, in a form that is the same however an adapter spells it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerKey {
    pub component: String,
    pub layer: String,
}

impl LayerKey {
    /// kohya's names have underscores for dots, and CLIP's come with or without a prefix.
    fn new(component: &str, layer: &str) -> Self {
        Self { component: component.into(), layer: layer.replace('.', "_").trim_start_matches("text_model_").into() }
    }

    /// For one of a component's weights.
    pub fn of_tensor(component: &str, tensor: &str) -> Self {
        Self::new(component, layer_of(tensor))
    }
}

/// What an adapter holds for one layer.
#[derive(Default)]
pub struct Layer {
    /// As the adapter spells it.
    name: String,
    down: Option<MappedTensor>,
    up: Option<MappedTensor>,
    alpha: Option<f32>,
}

impl Layer {
    /// Adds its change, times `strength`, to weights of this shape.
    pub fn merge_into(
        &self,
        weights: &mut [f32],
        shape: &[usize],
        config: Option<&AdapterConfig>,
        strength: f32,
    ) -> Result<()> {
        let name = &self.name;
        let (Some(down), Some(up)) = (&self.down, &self.up) else {
            bail!("it has only one of the two factors for `{name}`")
        };
        let rank = down.shape().first().copied().unwrap_or(0);
        let outputs = shape.first().copied().unwrap_or(0);
        let fits = rank > 0
            && up.shape().first() == Some(&outputs)
            && up.len() == outputs * rank
            && outputs * down.len() == rank * weights.len();
        ensure!(
            fits,
            "its factors for `{name}` have the shapes {:?} and {:?}, but the model's tensor is {shape:?}",
            up.shape(),
            down.shape()
        );
        let scale = match (self.alpha, config) {
            (Some(alpha), _) => alpha / rank as f32,
            (None, Some(config)) => config.scale(name, rank)?,
            (None, None) => 1.0,
        };
        Factors { down: &down.values(), up: &up.values(), rank }.merge_into(weights, strength * scale)
    }
}

/// An adapter's file, and PEFT's settings if they lie beside it.
pub struct AdapterFile {
    file: SafetensorsFile,
    /// Whether PEFT itself saved it, which leaves its scale to another file.
    pub needs_config: bool,
    peft_config: Option<Map<String, Value>>,
}

impl AdapterFile {
    /// `path` is a file, or the folder that PEFT or diffusers saved one in.
    pub fn open(path: &Path) -> Result<Self> {
        let path = if path.is_dir() {
            let found =
                [PEFT_TENSORS, DIFFUSERS_TENSORS].map(|name| path.join(name)).into_iter().find(|file| file.is_file());
            found.with_context(|| format!("it is a folder without {PEFT_TENSORS}; name the adapter's file"))?
        } else {
            path.into()
        };
        let file = SafetensorsFile::open(&path)?;
        let needs_config = path.ends_with(PEFT_TENSORS) || file.keys().iter().any(|key| key.starts_with(PEFT_PREFIX));
        let config_path = path.with_file_name(PEFT_CONFIG);
        let peft_config = (needs_config && config_path.exists()).then(|| files::read_json(&config_path)).transpose()?;
        Ok(Self { file, needs_config, peft_config })
    }

    /// What changes when the adapter does.
    pub fn key(&self) -> Result<String> {
        Ok(cache::key(&[&self.file.file, &serde_json::to_vec(&(self.needs_config, &self.peft_config))?]))
    }

    /// The settings for one component. diffusers stores each one's in the metadata, after that component's prefix.
    pub fn config(&self, component: &str) -> Result<Option<AdapterConfig>> {
        let Some(text) = self.file.metadata("lora_adapter_metadata") else {
            let config = self.peft_config.clone().map(AdapterConfig::parse).transpose();
            return config.with_context(|| format!("cannot use its {PEFT_CONFIG}"));
        };
        let stored: Map<String, Value> = serde_json::from_str(text).context("its metadata is not JSON")?;
        let prefix = if component == TEXT_ENCODER { "text_encoder." } else { "unet." };
        let fields: Map<String, Value> = stored
            .into_iter()
            .map(|(name, value)| (name.strip_prefix(prefix).unwrap_or(&name).into(), value))
            .collect();
        fields.contains_key("lora_alpha").then(|| AdapterConfig::parse(fields)).transpose()
    }

    pub fn layers(&self) -> Result<BTreeMap<LayerKey, Layer>> {
        let tensors = self.file.tensors(|key| Some(key.into()))?;
        ensure!(tensors.len() > 0, "it holds no tensors");
        let mut layers: BTreeMap<LayerKey, Layer> = BTreeMap::new();
        for (key, tensor) in tensors.iter() {
            let down = DOWN_ENDINGS.iter().find_map(|ending| key.strip_suffix(ending));
            let up = UP_ENDINGS.iter().find_map(|ending| key.strip_suffix(ending));
            let prefixed = down.or(up).or(key.strip_suffix(ALPHA_ENDING));
            let prefixed =
                prefixed.with_context(|| format!("its tensor `{key}` is no part of a plain LoRA adapter"))?;
            let (component, name) = split_prefix(prefixed);
            let layer = layers.entry(LayerKey::new(component, name)).or_default();
            layer.name = name.into();
            if down.is_some() {
                layer.down = Some(tensor.clone());
            } else if up.is_some() {
                layer.up = Some(tensor.clone());
            } else {
                layer.alpha = tensor.values().first().copied();
            }
        }
        ensure!(
            self.file.metadata(HASH_FIELD).is_none_or(|stored| stored == tensors.hash()),
            "it is damaged: its tensors do not have the hash in its metadata; copy it again"
        );
        Ok(layers)
    }
}

/// A layer's component, and its name within that.
fn split_prefix(layer: &str) -> (&'static str, &str) {
    let layer = layer.strip_prefix(PEFT_PREFIX).unwrap_or(layer);
    let prefixed = PREFIXES.iter().find_map(|&(prefix, component)| Some((component, layer.strip_prefix(prefix)?)));
    let is_text = layer.starts_with("text_model.") || layer.starts_with("encoder.layers.");
    prefixed.unwrap_or((if is_text { TEXT_ENCODER } else { DENOISER }, layer))
}
