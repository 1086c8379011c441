//! Writing a model as a folder that needs nothing outside itself.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::loaded;
use super::model_files::{Base, Change, ModelFiles};
use super::model_source::ModelSource;
use super::request::Request;
use super::schedule_options::ScheduleOptions;
use super::size::Size;
use crate::backend::{Precision, cpu, ort};
use crate::bundle::tables::Tables;
use crate::bundle::{Assumption, Bundle, BundleWriter, Manifest, OnlyPacked, Preset, Storage};
use crate::checkpoint::adapter::{Adapter, AdapterSet};
use crate::error::{Field, require};
use crate::export::merge_adapters;
use crate::kernels::InstructionSet;
use crate::process::Schedule;
use crate::progress::Progress;
use crate::sampler::Sampler;
use crate::{family, files};

/// How to export a model. Start from `ExportOptions::default()`, since fields may be added.
#[derive(Clone, Debug)]
pub struct ExportOptions {
    /// Changes to its schedule, which are stored.
    pub schedule: ScheduleOptions,
    /// The size and the settings that it gets as its defaults.
    pub preset: Preset,
    /// Adapters to merge into its weights.
    pub adapters: Vec<Adapter>,
    /// Another autoencoder, which takes the place of its own.
    pub vae: Option<PathBuf>,
    /// Whether to leave out the weights, so that it runs only from its packs.
    pub only_packed: bool,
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
            preset: Preset::default(),
            adapters: Vec::new(),
            vae: None,
            only_packed: false,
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
    options.check()?;
    // Weights that are only packed need not be copied first.
    let writer = BundleWriter::new(output.as_ref(), if options.only_packed { Storage::Refer } else { Storage::Copy })?;
    let mut manifest = if options.only_packed || options.vae.is_some() || !options.adapters.is_empty() {
        write_changed(model.as_ref(), &writer, options)?
    } else {
        write_components(&source, &writer, &options.progress)?
    };
    options.record_in(&mut manifest)?;
    manifest.check_whole()?;
    options.schedule.apply(&mut manifest)?;
    manifest.note_assumptions(&options.progress);
    let failure = format!("cannot export {}", manifest.name);
    let staged = writer.write_manifest(manifest).context(failure)?;

    check_preset(staged.manifest())?;

    // What `tune` has learnt about these weights goes with them.
    let tuned = if let ModelSource::Bundle(bundle) = &source { bundle } else { &staged };
    Tables::new(tuned, tuned.manifest().sample_shape, &tuned.manifest().schedule).copy_to(staged.folder())?;
    pack(&staged, options)?;
    if options.only_packed {
        writer.remove_weights(staged.manifest())?;
    }
    writer.finish().map(drop)
}

impl ExportOptions {
    fn check(&self) -> Result<()> {
        let has_only_cpu_packs = !self.pack.is_empty() && !self.precisions.is_empty() && self.pack_tensorrt.is_none();
        require!(
            !self.only_packed || has_only_cpu_packs,
            "a bundle without weights needs ",
            Field::ExportPack,
            ", and cannot run on TensorRT"
        );
        let is_fitted = self.preset.sampler == Some(Sampler::Fitted);
        require!(
            !is_fitted,
            Field::Sampler,
            " fitted is no default to store, since auto takes a fitted solver wherever there is one"
        );
        request_of(&self.preset).check()
    }

    fn record_in(&self, manifest: &mut Manifest) -> Result<()> {
        manifest.preset = self.preset.or(&manifest.preset);
        if manifest.preset.steps.is_some() {
            manifest.assumed.retain(|assumption| !matches!(assumption, Assumption::BaseModel(_)));
        }
        if self.only_packed {
            let reads_codes = manifest.latent.as_ref().is_some_and(|latent| latent.is_quantised);
            require!(!reads_codes, "this model's decoder looks up codes in its weights, so they cannot be left out");
            manifest.only_packed = Some(OnlyPacked {
                instructions: self.pack.iter().map(InstructionSet::to_string).collect(),
                precisions: self.precisions.iter().map(Precision::to_string).collect(),
            });
        }
        Ok(())
    }
}

fn request_of(preset: &Preset) -> Request {
    Request {
        steps: preset.steps,
        sampler: preset.sampler.unwrap_or_default(),
        cfg_scale: preset.cfg_scale,
        ..Default::default()
    }
}

/// Refuses here what would otherwise fail on the board.
fn check_preset(manifest: &Manifest) -> Result<()> {
    let size = Size::usual(manifest)?;
    loaded::check_cfg_scale(family::of(manifest)?, manifest.preset.cfg_scale)?;
    if manifest.preset.steps.is_none() && manifest.preset.sampler.is_none() {
        return Ok(());
    }
    let mut config = request_of(&manifest.preset).sampler_config();
    if let Some(defaults) = manifest.defaults.as_ref().filter(|_| config.sampler == Sampler::Auto) {
        config.sampler = defaults.sampler;
    }
    let usual_steps = manifest.defaults.as_ref().map(|defaults| defaults.steps);
    config.plan(&Schedule::new(manifest.schedule.clone())?, size.sample_shape, usual_steps).map(drop)
}

/// Starts from the model's bundle in the cache.
fn write_changed(model: &Path, writer: &BundleWriter, options: &ExportOptions) -> Result<Manifest> {
    let progress = &options.progress;
    let changes = options.vae.clone().map(Change::Autoencoder).into_iter().collect();
    ModelFiles::open(Base::Model(model.into()), changes, progress)?.read(progress, |base| {
        // Damage has this run again, so it must come to light before anything is written.
        base.check_weights()?;
        let none = AdapterSet::default();
        let adapters = none.with(&options.adapters, Field::Adapters, base, &none, progress)?;
        let manifest = merge_adapters(base, &adapters, writer)?;
        writer.keep_rest(base, &manifest)?;
        Ok(manifest)
    })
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
    let size = Size::usual(manifest)?;
    for component in bundle.components() {
        let signature = manifest.signature(&component.name, size.sample_shape)?;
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
