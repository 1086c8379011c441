//! Bundles that are made from other bundles, or from nothing but a configuration.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::adapter::Adapter;
use super::builder::Builder;
use super::checkpoint::Files;
use super::tensors::Tensors;
use super::unet_config::UNetConfig;
use super::{convert, unet};
use crate::Progress;
use crate::bundle::{Bundle, BundleWriter, CONFIG, Manifest, Role, cache, files};
use crate::process::ScheduleConfig;

/// The networks in `models/presets/`.
const PRESETS: [(&str, &str); 2] = [
    ("tiny", include_str!("../../models/presets/tiny.json")),
    ("small", include_str!("../../models/presets/small.json")),
];

/// The bundle in the cache that is determined by `identity`. `write` makes it if it is not there.
fn cached(
    label: &str,
    identity: &[&[u8]],
    progress: &Progress,
    write: impl FnOnce(&BundleWriter) -> Result<Manifest>,
) -> Result<Bundle> {
    let folder = cache::bundle_folder(label, &[&[&[super::REVISION][..]], identity].concat())?;
    cache::bundle(&folder, progress, || {
        let writer = BundleWriter::new(&folder)?;
        writer.describe(write(&writer)?)?;
        writer.finish()
    })
}

/// Like [`cached`], for a bundle that keeps all of `base` that `write` does not replace.
pub(super) fn derived(
    base: &Bundle,
    change: &[u8],
    progress: &Progress,
    write: impl FnOnce(&BundleWriter) -> Result<Manifest>,
) -> Result<Bundle> {
    cached(&base.manifest().name, &[base.key()?.as_bytes(), change], progress, |writer| {
        write(writer).and_then(|manifest| writer.link_rest(base, &manifest).map(|()| manifest))
    })
}

pub fn with_adapter(base: &Bundle, path: &Path, progress: &Progress) -> Result<Bundle> {
    let merged = || {
        let adapter = Adapter::open(path)?;
        derived(base, adapter.key()?.as_bytes(), progress, |writer| adapter.apply(base, writer))
    };
    merged().with_context(|| format!("cannot apply --lora {}", path.display()))
}

/// `base` with another autoencoder, from a folder or the hub.
pub fn with_autoencoder(base: &Bundle, name: &Path, progress: &Progress) -> Result<Bundle> {
    let replaced = || {
        let own = base.manifest().latent.as_ref().context("this model works on pixels, so it has no autoencoder")?;
        let files = Files::of_autoencoder(name, progress)?;
        derived(
            base,
            super::source::identity(&[files.config.clone(), files.weights.clone()])?.as_bytes(),
            progress,
            |writer| {
                let (latent, channels) = convert::autoencoder(&files, None, writer, progress)?;
                let fits = (channels, latent.factor) == (base.manifest().sample_shape[0], own.factor);
                ensure!(
                    fits,
                    "its latents have {channels} channels at 1/{} of the size, which the model's do not",
                    latent.factor
                );
                Ok(Manifest { latent: Some(latent), ..base.manifest().clone() })
            },
        )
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
    cached(&name, &[&text, &seed.to_le_bytes()], progress, |writer| {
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
