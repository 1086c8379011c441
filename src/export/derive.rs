//! Bundles that are made from other bundles, or from nothing but a configuration.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::ModelProto;

use super::builder::Builder;
use super::checkpoint::Files;
use super::layers::Map;
use super::tensors::Tensors;
use super::unet_config::UNetConfig;
use super::{adapter, convert, unet};
use crate::backend::cpu;
use crate::bundle::{
    Bundle, BundleWriter, CONFIG, Component, Manifest, Role, Written, cache, files, head_output, onnx,
};
use crate::process::ScheduleConfig;
use crate::{Progress, Variance};

/// The networks in `models/presets/`.
const PRESETS: [(&str, &str); 2] = [
    ("tiny", include_str!("../../models/presets/tiny.json")),
    ("small", include_str!("../../models/presets/small.json")),
];

/// The bundle in the cache that is determined by `identity`. `write` makes it if it is not there.
fn cached(label: &str, identity: &[&[u8]], write: impl FnOnce(&BundleWriter) -> Result<Manifest>) -> Result<Bundle> {
    let folder = cache::bundle_folder(label, &[&[&[super::REVISION][..]], identity].concat())?;
    cache::bundle(&folder, || {
        let writer = BundleWriter::new(&folder)?;
        writer.describe(write(&writer)?)?;
        writer.finish()
    })
}

/// Like [`cached`], for a bundle that keeps all of `base` that `write` does not replace.
fn derived(base: &Bundle, change: &[u8], write: impl FnOnce(&BundleWriter) -> Result<Manifest>) -> Result<Bundle> {
    let identity = [&serde_json::to_vec(base.manifest())?[..], &base.denoiser().graph_bytes()?, change];
    cached(&base.manifest().name, &identity, |writer| {
        write(writer).and_then(|manifest| writer.link_rest(base, &manifest).map(|()| manifest))
    })
}

/// Writes `model`, which is the network's graph, with what `change` makes of each tensor's values.
pub fn rewrite(
    network: &Component,
    mut model: ModelProto,
    writer: &BundleWriter,
    mut change: impl FnMut(&str, &[usize], &mut Cow<[f32]>) -> Result<()>,
) -> Result<Written> {
    let (weights, mut out) = (network.verified_weights()?, writer.network(network.role)?);
    for tensor in
        model.graph.iter_mut().flat_map(|graph| &mut graph.initializer).filter(|tensor| onnx::is_external(tensor))
    {
        let (shape, mut values) = (weights.shape(&tensor.name), Cow::Borrowed(weights.values(&tensor.name)));
        change(&tensor.name, shape, &mut values)?;
        *tensor = out.add(&tensor.name, shape, &values)?;
        weights.release();
    }
    out.finish(&model)
}

pub fn with_adapter(base: &Bundle, path: &Path) -> Result<Bundle> {
    let merged =
        || derived(base, blake3::hash(&files::map(path)?).as_bytes(), |writer| adapter::apply(base, path, writer));
    merged().with_context(|| format!("cannot apply --lora {}", path.display()))
}

/// `base` with another autoencoder, from a folder or the hub.
pub fn with_autoencoder(base: &Bundle, name: &Path, progress: &Progress) -> Result<Bundle> {
    let replaced = || {
        let own = base.manifest().latent.as_ref().context("this model works on pixels, so it has no autoencoder")?;
        let files = Files::of_autoencoder(name, progress)?;
        derived(base, super::source::identity(&[files.config.clone(), files.weights.clone()])?.as_bytes(), |writer| {
            let (latent, channels) = convert::autoencoder(&files, None, writer, progress)?;
            let fits = (channels, latent.factor) == (base.manifest().sample_shape[0], own.factor);
            ensure!(
                fits,
                "its latents have {channels} channels at 1/{} of the size, which the model's do not",
                latent.factor
            );
            Ok(Manifest { latent: Some(latent), ..base.manifest().clone() })
        })
    };
    replaced().with_context(|| format!("cannot use --vae {}", name.display()))
}

/// A `UNet2DModel` as PyTorch initialises one, from a preset's name or a `config.json`.
pub fn untrained(config: &Path, seed: u64, progress: &Progress) -> Result<Bundle> {
    let text = match PRESETS.iter().find(|(name, _)| config == Path::new(name) && !config.is_file()) {
        Some((_, text)) => text.as_bytes().to_vec(),
        None => std::fs::read(config).with_context(|| {
            format!("cannot read --from-scratch {}; name tiny, small or a UNet2DModel's config.json", config.display())
        })?,
    };
    let name = config.file_stem().unwrap_or_default().to_string_lossy();
    cached(&name, &[&text, &seed.to_le_bytes()], |writer| {
        let copy = writer.folder().join(CONFIG);
        files::write_whole(&copy, |file| Ok(file.write_all(&text)?))?;
        let unet = UNetConfig::read(if config.is_file() { config } else { &copy })
            .with_context(|| format!("cannot use --from-scratch {}", config.display()))?;
        ensure!(unet.cross_attention.is_none(), "--from-scratch takes a UNet2DModel, not a UNet2DConditionModel");
        let written =
            unet::build(Builder::new(Tensors::initial(seed), writer.network(Role::Denoiser)?, progress), &unet)?;
        Ok(Manifest::new(&name, unet.sample_shape(), Some(unet.size_multiple()), written, ScheduleConfig::default()))
    })
}

/// Takes these variance heads out of a denoiser's graph.
pub fn remove_heads(model: &mut ModelProto, heads: &[Variance]) {
    let is_head = |name: &str| heads.iter().any(|&head| name.starts_with(&head_output(head)));
    let graph = model.graph.get_or_insert_default();
    graph.node.retain(|node| !node.output.iter().any(|output| is_head(output)));
    graph.initializer.retain(|tensor| !is_head(&tensor.name));
    graph.output.retain(|output| !is_head(&output.name));
}

/// `base` with a new head on its last features: a norm, SiLU and a convolution that starts at zero.
pub fn with_head(base: &Bundle, head: Variance, progress: &Progress) -> Result<Bundle> {
    let (name, network, mut manifest) = (head_output(head), base.denoiser(), base.manifest().clone());
    derived(base, name.as_bytes(), |writer| {
        let (features, channels) = cpu::last_features(&network, &manifest.signature(manifest.sample_shape, None))?;
        let (mut model, weights, mut out) =
            (network.graph()?, network.verified_weights()?, writer.network(Role::Denoiser)?);
        remove_heads(&mut model, &[head]);
        for tensor in
            model.graph.iter_mut().flat_map(|graph| &mut graph.initializer).filter(|tensor| onnx::is_external(tensor))
        {
            *tensor = out.add(&tensor.name, weights.shape(&tensor.name), weights.values(&tensor.name))?;
            weights.release();
        }
        let mut builder = Builder::extend(model, Tensors::Neutral, out, progress);
        let groups =
            (1..=32).rev().find(|&groups| channels.is_multiple_of(groups) && channels >= 2 * groups).unwrap_or(1);
        let mut map = builder.group_norm(&format!("{name}.norm"), &Map { value: features, channels }, groups, 1e-5)?;
        map.value = builder.silu(&map.value);
        let map = builder.conv(&format!("{name}.conv"), &map, manifest.sample_shape[0], 3)?;
        builder.output_like_the_first(&name, &map.value);
        manifest.record(Role::Denoiser, builder.finish()?);
        manifest.variance_heads.retain(|&other| other != head);
        manifest.variance_heads.push(head);
        Ok(manifest)
    })
}
