//! Writing a model as a folder that needs nothing outside itself.

use std::path::Path;

use anyhow::{Context, Result};

use super::model_files::{Base, ModelFiles};
use super::model_source::ModelSource;
use super::schedule_options::ScheduleOptions;
use crate::backend::{Precision, cpu, ort};
use crate::bundle::tables::Tables;
use crate::bundle::{Bundle, BundleWriter, Manifest, Storage};
use crate::kernels::InstructionSet;
use crate::progress::Progress;
use crate::{family, files};

/// How to export a model. Start from `ExportOptions::default()`, since fields may be added.
#[derive(Clone, Debug)]
pub struct ExportOptions {
    /// Changes to its schedule, which are stored.
    pub schedule: ScheduleOptions,
    /// The instruction sets to also store the weights for, as the CPU back end reads them.
    pub pack: Vec<InstructionSet>,
    /// Also stores a TensorRT engine for this machine's GPU, for this many images at a time.
    pub pack_tensorrt: Option<usize>,
    /// The precisions to pack.
    pub precisions: Vec<Precision>,
    /// Who hears how the work goes.
    pub progress: Progress,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self {
            schedule: ScheduleOptions::default(),
            pack: Vec::new(),
            pack_tensorrt: None,
            precisions: vec![Precision::Auto],
            progress: Progress::default(),
        }
    }
}

/// Writes anything that [`Model::load`](crate::Model::load) takes as a bundle in `output`, which must be new or
/// empty. Weights keep the type that they were stored in.
pub fn export(model: impl AsRef<Path>, output: impl AsRef<Path>, options: &ExportOptions) -> Result<()> {
    let source = ModelSource::find(model.as_ref())?;
    files::require_free(output.as_ref())?;
    let writer = BundleWriter::new(output.as_ref(), Storage::Copy)?;
    let mut manifest = write_components(&source, &writer, &options.progress)?;
    manifest.check_whole()?;
    options.schedule.apply(&mut manifest)?;
    manifest.note_assumptions(&options.progress);
    let failure = format!("cannot export {}", manifest.name);
    let staged = writer.write_manifest(manifest).context(failure)?;

    // What `tune` has learnt about these weights goes with them.
    let tuned = if let ModelSource::Bundle(bundle) = &source { bundle } else { &staged };
    Tables::new(tuned, tuned.manifest().sample_shape, &tuned.manifest().schedule).copy_to(staged.folder())?;
    pack(&staged, options)?;
    writer.finish().map(drop)
}

fn write_components(source: &ModelSource, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
    let copy = |bundle: &Bundle| -> Result<Manifest> {
        writer.keep_rest(bundle, bundle.manifest())?;
        Ok(bundle.manifest().clone())
    };
    let location = match source {
        ModelSource::Bundle(bundle) => return copy(bundle),
        ModelSource::Checkpoint(location) => location,
    };
    // A hub model that has run before is exported without asking the hub anything.
    if source.is_on_hub()
        && let Ok(cached) = source.bundle_folder().and_then(|folder| Bundle::open(&folder))
        && cached.check_weights().is_ok()
    {
        return copy(&cached);
    }
    family::build(location, writer, progress)
}

fn pack(bundle: &Bundle, options: &ExportOptions) -> Result<()> {
    let manifest = bundle.manifest();
    for component in bundle.components() {
        let signature = manifest.signature(&component.name, manifest.sample_shape)?;
        for &precision in &options.precisions {
            for &instructions in &options.pack {
                cpu::pack_into_bundle(component, &signature, instructions, precision, &options.progress)?;
            }
            if let Some(count) = options.pack_tensorrt {
                ort::pack_tensorrt(component, &signature, count, precision, &options.progress)?;
            }
        }
    }
    Ok(())
}

/// Writes a model's U-Net as a folder that diffusers loads. For a model on pixels, that is a whole pipeline.
pub fn export_diffusers(
    model: impl AsRef<Path>,
    output: impl AsRef<Path>,
    schedule: &ScheduleOptions,
    progress: &Progress,
) -> Result<()> {
    let mut files = ModelFiles::open(Base::Model(model.as_ref().into()), Vec::new(), progress)?;
    let mut manifest = files.bundle().manifest().clone();
    schedule.apply(&mut manifest)?;
    manifest.note_assumptions(progress);
    files.read(progress, |bundle| family::write_diffusers(bundle, &manifest.schedule, output.as_ref()))
}
