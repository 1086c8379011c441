//! The list of families, and the way from a checkpoint or a manifest to one of them.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::common::{single_file, unet_pipeline};
use super::definition::Family;
use super::{catalogue, onnx, stable_diffusion, unconditional};
use crate::bundle::{BundleWriter, Manifest};
use crate::checkpoint::{Checkpoint, Location, PipelineIndex, contents};
use crate::progress::Progress;

/// The first that recognises a checkpoint gets it.
const FAMILIES: &[&dyn Family] = &[
    &onnx::OnnxFile,
    #[cfg(test)]
    &super::example::Example,
    &stable_diffusion::StableDiffusion::CLASSIC,
    &stable_diffusion::StableDiffusion::XL,
    &unconditional::Unconditional,
];

/// The family of a bundle.
pub fn of(manifest: &Manifest) -> Result<&'static dyn Family> {
    let name = &manifest.family;
    let family = FAMILIES.iter().copied().find(|family| family.name() == name);
    family.with_context(|| format!("the model's family is `{name}`, which this fewstep does not know; update fewstep"))
}

fn recognise(checkpoint: &Checkpoint) -> Result<&'static dyn Family> {
    for &family in FAMILIES {
        if family.recognises(checkpoint)? {
            return Ok(family);
        }
    }
    let name = checkpoint.name();
    if let Some(file) = checkpoint.tensor_file()? {
        bail!(single_file::misplaced(file, contents::MODEL));
    }
    let index = PipelineIndex::of(checkpoint)?;
    bail!(
        "{} describes a {}: {}. fewstep does not run that family; use Stable Diffusion 1 or 2 or SDXL, such as stabilityai/sd-turbo, or run this model with diffusers",
        index.path.as_deref().unwrap_or(Path::new(name)).display(),
        index.pipeline_class().unwrap_or("pipeline"),
        unet_pipeline::other_kind(&index).unwrap_or("a kind of model that is not known")
    )
}

/// Asks for all the files of a checkpoint of any family.
pub fn locate(checkpoint: &Checkpoint) -> Result<()> {
    recognise(checkpoint)?.locate(checkpoint)
}

/// Fetches a checkpoint of any family, writes its components, and returns its manifest.
pub fn build(location: &Location, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
    let checkpoint = location.fetch(progress, &locate)?;
    let family = recognise(&checkpoint)?;
    let mut manifest = family.build(&checkpoint, writer, progress)?;
    manifest.name = location.name();
    manifest.family = family.name().into();
    family.adjust_schedule(&mut manifest.schedule);
    manifest.defaults = manifest.defaults.take().or(family.defaults());
    catalogue::apply(&mut manifest, location, &checkpoint, writer)?;
    Ok(manifest)
}
