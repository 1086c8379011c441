//! `fewstep info`. It downloads nothing.

use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::Serialize;
use serde::de::IgnoredAny;
use strum::VariantArray;

use super::{Results, remake, terminal};
use crate::backend::ort;
use crate::bundle::{Bundle, PACKED, cache, tables};
use crate::export::Source;
use crate::kernels::level2_cache_bytes;
use crate::{Backend, DEFAULT_MODEL, Defaults, DeviceOptions, InstructionSet, Manifest, Progress, tune};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep info
  fewstep info -m my-bundle --json
  fewstep info picture.png")]
pub struct Arguments {
    /// A bundle, a diffusers folder, an .onnx file or a Hugging Face id
    #[arg(short, long, default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// A picture that fewstep made, to print the command that makes it again
    #[arg(conflicts_with = "model")]
    picture: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    model: String,
    /// Both are absent until the model has been exported.
    bundle: Option<Folder>,
    manifest: Option<Manifest>,
    /// The step counts that have a fitted solver.
    fitted_steps: Vec<usize>,
    cpu: Cpu,
    backends: Vec<BackendState>,
    caches: Vec<Folder>,
}

#[derive(Serialize)]
struct Cpu {
    instructions: String,
    available: Vec<String>,
    /// What `half` computes in, where it exists.
    half: Option<String>,
    threads: usize,
    level2_cache_bytes: usize,
}

#[derive(Serialize)]
struct BackendState {
    name: String,
    works: bool,
    detail: String,
}

#[derive(Serialize)]
struct Folder {
    path: String,
    bytes: u64,
}

impl Folder {
    fn measure(path: &Path) -> Self {
        let files = walkdir::WalkDir::new(path).into_iter().flatten().filter(|entry| entry.file_type().is_file());
        Self {
            path: path.display().to_string(),
            bytes: files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum(),
        }
    }
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    if let Some(picture) = &arguments.picture {
        let words = remake::command(picture, progress)?;
        // A prompt may have several lines.
        let lines: Vec<String> = shlex::try_join(words.iter().map(String::as_str))?
            .split('\n')
            .map(|line| terminal::plain(&line.replace(['\t', '\r'], " ")))
            .collect();
        return out.print(lines.join("\n"), serde_json::json!({"command": words}));
    }
    let source = Source::find(&arguments.model)?;
    let folder = match source {
        // A machine with no home folder has no cache to look in.
        Source::Hub(_) => source.bundle_folder().ok(),
        _ => Some(source.bundle_folder()?),
    };
    let bundle = folder.filter(|folder| folder.exists()).map(|folder| Bundle::open(&folder)).transpose()?;
    let best = InstructionSet::best();
    let backends = Backend::VARIANTS.iter().map(|&backend| {
        let state = if backend == Backend::Cpu { Ok(best.to_string()) } else { ort::probe(backend) };
        BackendState {
            name: backend.to_string(),
            works: state.is_ok(),
            detail: state.unwrap_or_else(|error| format!("{error:#}")),
        }
    });
    let caches = cache::folder()
        .into_iter()
        .flat_map(|folder| [cache::BUNDLES, PACKED, cache::TRAJECTORIES, tables::TABLES].map(|part| folder.join(part)));
    #[cfg(feature = "download")]
    let caches = caches.chain(crate::bundle::hub::cache_folder());
    let report = Report {
        model: arguments.model.display().to_string(),
        bundle: bundle.as_ref().map(|bundle| Folder::measure(bundle.folder())),
        fitted_steps: bundle.as_ref().map_or(Ok(Vec::new()), fitted_steps)?,
        manifest: bundle.map(|bundle| bundle.manifest().clone()),
        cpu: Cpu {
            instructions: best.to_string(),
            available: InstructionSet::available().iter().map(InstructionSet::to_string).collect(),
            half: best.layout(true).map(|layout| format!("{:?}", layout.encoding).to_lowercase()),
            threads: DeviceOptions::default().thread_count(),
            level2_cache_bytes: level2_cache_bytes(),
        },
        backends: backends.collect(),
        caches: caches.map(|folder| Folder::measure(&folder)).collect(),
    };
    out.print(report.text(), &report)
}

fn fitted_steps(bundle: &Bundle) -> Result<Vec<usize>> {
    let tables = tables::Tables::new(bundle, bundle.manifest().sample_shape, &bundle.manifest().schedule);
    let guided = bundle.manifest().defaults.as_ref().filter(|_| bundle.manifest().text.is_some());
    let cfg_scale = guided.map(|defaults| defaults.cfg_scale);
    let found = (1..=tune::MOST_STEPS)
        .map(|steps| tables.find(&tables::solver_name(steps, cfg_scale), |_: IgnoredAny| Ok(steps)));
    found.filter_map(Result::transpose).collect()
}

impl Report {
    fn text(&self) -> String {
        let folder = |folder: &Folder| format!("{} ({})", folder.path, DecimalBytes(folder.bytes));
        let mut rows = vec![("model", self.model.clone())];
        rows.push((
            "bundle",
            self.bundle.as_ref().map_or("not exported yet; `fewstep generate` does that".into(), folder),
        ));
        if let Some(manifest @ Manifest { parameters, weights_hash, schedule, .. }) = &self.manifest {
            let [channels, height, width] = manifest.image_shape(manifest.sample_shape);
            let curve = if let Some(blur) = schedule.blur {
                format!("blurring to {blur} pixels, with cosine")
            } else if schedule.trained_betas.is_some() {
                "listed".into()
            } else {
                schedule.beta_schedule.to_string()
            };
            rows.push(("images", format!("{width}x{height}, {channels} channels")));
            rows.extend(manifest.latent.as_ref().map(|latent| {
                ("latents", format!("{} channels at 1/{} of the size", manifest.sample_shape[0], latent.factor))
            }));
            rows.extend(manifest.text.as_ref().zip(manifest.defaults.as_ref()).map(
                |(text, Defaults { steps, sampler, cfg_scale })| {
                    (
                        "prompt",
                        format!(
                            "up to {} tokens; by default {steps} steps of {sampler} at a guidance of {cfg_scale}",
                            text.tokens - 2
                        ),
                    )
                },
            ));
            rows.extend(manifest.variance_heads.iter().map(|head| ("head", format!("for --variance {head}"))));
            rows.push(("weights", format!("{:.1} million, hash {}", *parameters as f64 / 1e6, &weights_hash[..16])));
            rows.push((
                "schedule",
                format!(
                    "{} steps of {curve} betas, predicting {}",
                    schedule.num_train_timesteps, schedule.prediction_type
                ),
            ));
            rows.extend(manifest.assumed.iter().map(|assumption| ("assumed", assumption.note())));
        }
        if !self.fitted_steps.is_empty() {
            let counts: Vec<String> = self.fitted_steps.iter().map(usize::to_string).collect();
            rows.push(("fitted for", format!("{} steps", counts.join(", "))));
        }
        let Cpu { instructions, available, half, threads, level2_cache_bytes } = &self.cpu;
        rows.push(("instructions", format!("{instructions} (available: {})", available.join(", "))));
        rows.push((
            "precision",
            half.as_ref().map_or("f32".into(), |half| format!("half ({half}) by default, or f32")),
        ));
        rows.push(("threads", format!("{threads}, each with {} KiB of level-2 cache", level2_cache_bytes / 1024)));
        rows.extend(self.backends.iter().map(|state| {
            (
                "backend",
                format!("{}: {}: {}", state.name, if state.works { "works" } else { "unavailable" }, state.detail),
            )
        }));
        rows.extend(self.caches.iter().map(|cache| ("cache", folder(cache))));
        rows.iter()
            .map(|(label, value)| format!("{label:<13}{}", terminal::plain(value)))
            .collect::<Vec<_>>()
            .join("\n")
    }
}
