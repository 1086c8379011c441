//! LoRA adapters (Hu et al. 2022) as safetensors: writing ours, and merging anyone's into a bundle.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};
use safetensors::SafeTensors;
use serde_json::{Map, Value};

use super::adapter_config::AdapterConfig;
use super::head;
use super::tensors::{self, checkpoint_shape};
use crate::bundle::{Assumption, Bundle, BundleWriter, Manifest, Role, WeightsHash, cache, files};

const PEFT_TENSORS: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
/// What PEFT puts before every layer's name.
const PEFT_PREFIX: &str = "base_model.model.";
const DIFFUSERS_TENSORS: &str = "pytorch_lora_weights.safetensors";
/// The field of our own files' metadata that holds the hash of their tensors.
const HASH_FIELD: &str = "fewstep_tensors_hash";

/// What follows a layer's name in PEFT's, diffusers' and kohya's files, for the factor that comes
/// first, the one that comes second, and the scale.
const ENDINGS: [&[&str]; 3] = [
    &[".lora_A.weight", ".lora.down.weight", ".lora_down.weight", ".lora_linear_layer.down.weight"],
    &[".lora_B.weight", ".lora.up.weight", ".lora_up.weight", ".lora_linear_layer.up.weight"],
    &[".alpha"],
];
const PREFIXES: [(&str, Role); 4] = [
    ("text_encoder.", Role::Text),
    ("lora_te_", Role::Text),
    ("unet.", Role::Denoiser),
    ("lora_unet_", Role::Denoiser),
];

/// Adds `scale · up · down` to `weights`, all of which are row-major.
pub fn merge(weights: &mut [f32], [down, up]: [&[f32]; 2], rank: usize, scale: f32) -> Result<()> {
    let (rows, columns) = (up.len() / rank, down.len() / rank);
    let (up, down) = (ArrayView2::from_shape((rows, rank), up)?, ArrayView2::from_shape((rank, columns), down)?);
    general_mat_mul(scale, &up, &down, 1.0, &mut ArrayViewMut2::from_shape((rows, columns), weights)?);
    Ok(())
}

fn layer_of(tensor: &str) -> &str {
    tensor.strip_suffix(".weight").unwrap_or(tensor)
}

/// kohya's names have underscores for dots, and CLIP's come with or without a prefix.
fn comparable(layer: &str) -> String {
    layer.replace('.', "_").trim_start_matches("text_model_").into()
}

/// Writes an adapter from each adapted tensor's name, shape and two factors.
pub fn write<'a>(
    path: &Path,
    base: &Manifest,
    layers: impl Iterator<Item = (&'a str, &'a [usize], [&'a [f32]; 2])>,
) -> Result<()> {
    let mut named = Vec::new();
    for (name, shape, [down, up]) in layers {
        let (shape, rank) = (checkpoint_shape(name, shape), up.len() / shape[0]);
        let ones = vec![1; shape.len() - 2];
        let shapes = [[&[rank], &shape[1..]].concat(), [&[shape[0], rank], &ones[..]].concat()];
        for ((values, shape), endings) in [down, up].into_iter().zip(shapes).zip(ENDINGS) {
            named.push((format!("unet.{}{}", layer_of(name), endings[0]), shape, values));
        }
    }
    let mut hash = WeightsHash::default();
    named.iter().for_each(|(name, _, values)| hash.add(name, values));
    let hash = hash.finish();
    let metadata = [
        ("format_version", "1"),
        ("base_model", &base.name),
        ("base_weights_hash", &base.weights_hash),
        (HASH_FIELD, &hash),
    ];
    tensors::write(path, named, &metadata)
}

/// A layer's network, and its name within that.
fn locate(layer: &str) -> (Role, &str) {
    let layer = layer.strip_prefix(PEFT_PREFIX).unwrap_or(layer);
    let prefixed = PREFIXES.iter().find_map(|&(prefix, role)| Some((role, layer.strip_prefix(prefix)?)));
    let is_text = layer.starts_with("text_model.") || layer.starts_with("encoder.layers.");
    prefixed.unwrap_or((if is_text { Role::Text } else { Role::Denoiser }, layer))
}

struct Factor {
    shape: Vec<usize>,
    values: Vec<f32>,
}

/// What an adapter holds for one layer.
#[derive(Default)]
struct Layer {
    /// As the adapter spells it.
    name: String,
    down: Option<Factor>,
    up: Option<Factor>,
    alpha: Option<f32>,
}

/// An adapter's file, and PEFT's settings if they lie beside it.
pub struct Adapter {
    path: PathBuf,
    bytes: Mmap,
    /// Whether PEFT itself saved it, which leaves its scale to another file.
    needs_config: bool,
    config: Option<Map<String, Value>>,
}

impl Adapter {
    /// `path` is a file, or the folder that PEFT or diffusers saved one in.
    pub fn open(path: &Path) -> Result<Self> {
        let mut within = [PEFT_TENSORS, DIFFUSERS_TENSORS].into_iter().map(|name| path.join(name));
        let path = match path.is_dir() {
            true => within
                .find(|file| file.is_file())
                .with_context(|| format!("it is a folder without {PEFT_TENSORS}; name the adapter's file"))?,
            false => path.into(),
        };
        let bytes = files::map(&path)?;
        let needs_config = path.ends_with(PEFT_TENSORS)
            || tensors::parse(&path, &bytes)?.names().iter().any(|name| name.starts_with(PEFT_PREFIX));
        let config = Some(path.with_file_name(PEFT_CONFIG)).filter(|config| needs_config && config.exists());
        let config = config.map(|config| files::read_json(&config)).transpose()?;
        Ok(Self { path, bytes, needs_config, config })
    }

    /// What changes when the adapter does.
    pub fn key(&self) -> Result<String> {
        Ok(cache::key(&[&self.bytes, &serde_json::to_vec(&(self.needs_config, &self.config))?]))
    }

    fn metadata(&self, field: &str) -> Result<Option<String>> {
        let (_, header) = SafeTensors::read_metadata(&self.bytes)?;
        Ok(header.metadata().as_ref().and_then(|fields| fields.get(field)).cloned())
    }

    /// The settings for one network. diffusers stores each network's in the metadata, after that network's name.
    fn config(&self, role: Role) -> Result<Option<AdapterConfig>> {
        let Some(text) = self.metadata("lora_adapter_metadata")? else {
            let config = self.config.clone().map(AdapterConfig::parse).transpose();
            return config.with_context(|| format!("cannot use its {PEFT_CONFIG}"));
        };
        let stored: Map<String, Value> = serde_json::from_str(&text).context("its metadata is not JSON")?;
        let prefix = if role == Role::Text { "text_encoder." } else { "unet." };
        let fields = stored.into_iter().map(|(name, value)| (name.strip_prefix(prefix).unwrap_or(&name).into(), value));
        let fields: Map<String, Value> = fields.collect();
        fields.contains_key("lora_alpha").then(|| AdapterConfig::parse(fields)).transpose()
    }

    /// By network and comparable name.
    fn layers(&self) -> Result<BTreeMap<(Role, String), Layer>> {
        let mut layers: BTreeMap<_, Layer> = BTreeMap::new();
        let mut hash = WeightsHash::default();
        for (name, view) in tensors::parse(&self.path, &self.bytes)?.tensors() {
            let [down, up, alpha] = ENDINGS.map(|endings| endings.iter().find_map(|ending| name.strip_suffix(ending)));
            let layer = down.or(up).or(alpha);
            let layer = layer.with_context(|| format!("its tensor `{name}` is no part of a plain LoRA adapter"))?;
            let (role, layer_name) = locate(layer);
            let factor = Factor { shape: view.shape().into(), values: tensors::floats(&name, &view)? };
            hash.add(&name, &factor.values);
            let layer = layers.entry((role, comparable(layer_name))).or_default();
            layer.name = layer_name.into();
            match (down, up) {
                (Some(_), _) => layer.down = Some(factor),
                (_, Some(_)) => layer.up = Some(factor),
                _ => layer.alpha = factor.values.first().copied(),
            }
        }
        ensure!(!layers.is_empty(), "it holds no tensors");
        ensure!(
            self.metadata(HASH_FIELD)?.is_none_or(|stored| stored == hash.finish()),
            "it is damaged: its tensors do not have the hash in its metadata; copy it again"
        );
        Ok(layers)
    }

    /// Writes `base` with the adapter merged into it.
    pub fn apply(&self, base: &Bundle, writer: &BundleWriter) -> Result<Manifest> {
        let mut layers = self.layers()?;
        let mut manifest = base.manifest().clone();
        for network in base.networks() {
            if layers.keys().all(|(role, _)| *role != network.role) {
                continue;
            }
            let config = self.config(network.role)?;
            if self.needs_config && config.is_none() && !manifest.assumed.contains(&Assumption::AdapterScale) {
                manifest.assumed.push(Assumption::AdapterScale);
            }
            let mut model = network.graph()?;
            let mut out = writer.network(network.role)?;
            if network.role == Role::Denoiser {
                head::remove_all(&mut model, &mut manifest);
            }
            out.add_all(&mut model, &network.weights()?, |name, shape, values| {
                match layers.remove(&(network.role, comparable(layer_of(name)))) {
                    Some(layer) => layer.merge_into(values.to_mut(), shape, config.as_ref()),
                    None => Ok(()),
                }
            })?;
            manifest.record(network.role, out.finish(&model)?);
        }
        match layers.into_keys().next() {
            Some((role, layer)) => bail!(
                "it adapts `{layer}` of the {role} network, which this model lacks; use the model that it was trained on"
            ),
            None => Ok(manifest),
        }
    }
}

impl Layer {
    fn merge_into(self, weights: &mut [f32], shape: &[usize], config: Option<&AdapterConfig>) -> Result<()> {
        let Self { name, down: Some(down), up: Some(up), alpha } = self else {
            bail!("it has only one of the two factors for `{}`", self.name)
        };
        let rank = down.shape.first().copied().unwrap_or(0);
        let fits = rank > 0
            && up.shape.first() == shape.first()
            && up.values.len() == shape[0] * rank
            && shape[0] * down.values.len() == rank * weights.len();
        ensure!(
            fits,
            "its factors for `{name}` have the shapes {:?} and {:?}, but the model's tensor is {shape:?}",
            up.shape,
            down.shape
        );
        let scale = match (alpha, config) {
            (Some(alpha), _) => alpha / rank as f32,
            (None, Some(config)) => config.scale(&name, rank)?,
            (None, None) => 1.0,
        };
        merge(weights, [&down.values, &up.values], rank, scale)
    }
}
