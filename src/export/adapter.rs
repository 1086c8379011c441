//! LoRA adapters (Hu et al. 2022) as safetensors: writing ours, and merging anyone's into a bundle.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};
use safetensors::SafeTensors;

use super::head;
use super::tensors::{self, checkpoint_shape};
use crate::bundle::{Bundle, BundleWriter, Manifest, Role, files};

/// What follows a layer's name in PEFT's, diffusers' and kohya's files, for the factor that comes
/// first, the one that comes second, and the scale.
const ENDINGS: [&[&str]; 3] = [
    &[".lora_A.weight", ".lora.down.weight", ".lora_down.weight", ".lora_linear_layer.down.weight"],
    &[".lora_B.weight", ".lora.up.weight", ".lora_up.weight", ".lora_linear_layer.up.weight"],
    &[".alpha"],
];
const PREFIXES: [(&str, Role); 6] = [
    ("text_encoder.", Role::Text),
    ("lora_te_", Role::Text),
    ("unet.", Role::Denoiser),
    ("lora_unet_", Role::Denoiser),
    ("base_model.model.", Role::Denoiser),
    ("", Role::Denoiser),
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
    let metadata = [("format_version", "1"), ("base_model", &base.name), ("base_weights_hash", &base.weights_hash)];
    tensors::write(path, named, &metadata)
}

/// Writes `base` with the adapter at `path` merged into it.
pub fn apply(base: &Bundle, path: &Path, writer: &BundleWriter) -> Result<Manifest> {
    let bytes = files::map(path)?;
    let file = tensors::parse(path, &bytes)?;
    let mut layers: BTreeMap<(Role, String), [Option<_>; 3]> = BTreeMap::new();
    for (name, view) in file.tensors() {
        let ending = |(part, endings): (usize, &[&str])| {
            Some((part, endings.iter().find_map(|ending| name.strip_suffix(ending))?))
        };
        let (part, layer) = ENDINGS
            .into_iter()
            .enumerate()
            .find_map(ending)
            .with_context(|| format!("its tensor `{name}` is no part of a plain LoRA adapter"))?;
        let key = PREFIXES.iter().find_map(|&(prefix, role)| Some((role, comparable(layer.strip_prefix(prefix)?))));
        layers.entry(key.unwrap_or((Role::Denoiser, String::new()))).or_default()[part] =
            Some((view.shape().to_vec(), tensors::floats(&name, &view)?));
    }
    ensure!(!layers.is_empty(), "it holds no tensors");
    let scales = stated_scales(&bytes)?;
    let mut manifest = base.manifest().clone();
    for network in
        base.networks().filter(|network| layers.keys().any(|(role, _)| *role == network.role)).collect::<Vec<_>>()
    {
        let (mut model, mut out) = (network.graph()?, writer.network(network.role)?);
        if network.role == Role::Denoiser {
            head::remove_all(&mut model, &mut manifest);
        }
        out.add_all(&mut model, &network.verified_weights()?, |name, shape, values| {
            let Some(parts) = layers.remove(&(network.role, comparable(layer_of(name)))) else { return Ok(()) };
            let [Some((down_shape, down)), Some((up_shape, up)), alpha] = parts else {
                bail!("it has only one of the two factors for `{name}`")
            };
            let rank = down_shape.first().copied().unwrap_or(0);
            let fits = rank > 0
                && up_shape.first() == shape.first()
                && up.len() == shape[0] * rank
                && shape[0] * down.len() == rank * values.len();
            ensure!(
                fits,
                "its factors for `{name}` have the shapes {up_shape:?} and {down_shape:?}, but the model's tensor is {shape:?}"
            );
            let own_scale = alpha.and_then(|(_, alpha)| Some(alpha.first()? / rank as f32));
            merge(values.to_mut(), [&down, &up], rank, own_scale.or(scales.get(&network.role).copied()).unwrap_or(1.0))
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

/// diffusers stores PEFT's settings in the file's metadata, and they can scale the whole adapter.
fn stated_scales(bytes: &[u8]) -> Result<BTreeMap<Role, f32>> {
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let Some(text) = header.metadata().as_ref().and_then(|fields| fields.get("lora_adapter_metadata")) else {
        return Ok(BTreeMap::new());
    };
    let fields: HashMap<String, serde_json::Value> = serde_json::from_str(text)?;
    let is_set =
        |value: &serde_json::Value| value.as_object().is_some_and(|pattern| !pattern.is_empty()) || *value == true;
    let varies = |name: &str| ["alpha_pattern", "rank_pattern", "use_rslora"].iter().any(|field| name.ends_with(field));
    if let Some((name, _)) = fields.iter().find(|(name, value)| varies(name) && is_set(value)) {
        bail!("it sets {name}, which is not supported; fuse it into the model with diffusers");
    }
    let scale = |prefix: &str| {
        Some(fields.get(&format!("{prefix}lora_alpha"))?.as_f64()? / fields.get(&format!("{prefix}r"))?.as_f64()?)
    };
    Ok(PREFIXES.iter().filter_map(|&(prefix, role)| Some((role, scale(prefix)? as f32))).collect())
}
