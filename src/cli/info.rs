//! `fewstep info`. It downloads nothing.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fewstep::{Backend, CpuInfo, DEFAULT_MODEL, Fact, Manifest, Progress};
use indicatif::DecimalBytes;
use serde::Serialize;
use strum::VariantArray;

use crate::terminal::{self, Results};
use crate::{flags, remake};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep info
  fewstep info -m my-bundle --json
  fewstep info picture.png")]
pub struct Arguments {
    /// A checkpoint's file or folder, a bundle, an .onnx file, a Hugging Face id or a short name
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
    #[serde(skip)]
    facts: Vec<Fact>,
    short_names: Vec<&'static str>,
    cpu: CpuInfo,
    backends: Vec<BackendState>,
    caches: Vec<Folder>,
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
        Self { path: path.display().to_string(), bytes: fewstep::cache::bytes(path) }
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
    let model = fewstep::inspect(&arguments.model)?;
    let report = Report {
        model: arguments.model.display().to_string(),
        bundle: model.folder.as_deref().map(Folder::measure),
        manifest: model.manifest,
        fitted_steps: model.fitted_steps,
        facts: model.facts,
        short_names: fewstep::KnownModel::all().iter().map(|model| model.name.as_str()).collect(),
        cpu: CpuInfo::detect(),
        backends: Backend::VARIANTS.iter().copied().map(BackendState::probe).collect(),
        caches: fewstep::cache::folders().iter().map(|folder| Folder::measure(folder)).collect(),
    };
    out.print(report.text(), &report)
}

impl BackendState {
    fn probe(backend: Backend) -> Self {
        let result = backend.probe();
        let works = result.is_ok();
        let detail = result.unwrap_or_else(|error| fewstep::describe(&error, flags::spell));
        Self { name: backend.to_string(), works, detail }
    }
}

/// Lines of a label and a text.
#[derive(Default)]
struct Lines(Vec<String>);

impl Lines {
    fn add(&mut self, label: &str, text: impl AsRef<str>) {
        self.0.push(format!("{label:<13}{}", terminal::plain(text.as_ref())));
    }

    fn add_folder(&mut self, label: &str, folder: &Folder) {
        self.add(label, format!("{} ({})", folder.path, DecimalBytes(folder.bytes)));
    }
}

impl Report {
    fn text(&self) -> String {
        let mut lines = Lines::default();
        lines.add("model", &self.model);
        match &self.bundle {
            Some(folder) => lines.add_folder("bundle", folder),
            None => lines.add("bundle", "not exported yet; `fewstep generate` does that"),
        }
        if let Some(manifest) = &self.manifest {
            self.describe_model(manifest, &mut lines);
        }
        self.describe_machine(&mut lines);
        lines.0.join("\n")
    }

    fn describe_model(&self, manifest: &Manifest, lines: &mut Lines) {
        lines.add("family", &manifest.family);
        let [channels, height, width] = manifest.image_shape(manifest.sample_shape);
        let preset = &manifest.preset;
        let width = preset.width.unwrap_or(width);
        let height = preset.height.unwrap_or(height);
        lines.add("images", format!("{width}x{height}, {channels} channels"));
        if let Some(latent) = &manifest.latent {
            lines.add("latents", format!("{} channels at 1/{} of the size", manifest.sample_shape[0], latent.factor));
        }
        for fact in &self.facts {
            lines.add(fact.label, &fact.text);
        }
        let steps = preset.steps.map(|steps| format!("--steps {steps}"));
        let sampler = preset.sampler.map(|sampler| format!("--sampler {sampler}"));
        let cfg_scale = preset.cfg_scale.map(|scale| format!("--cfg-scale {scale}"));
        let settings: Vec<String> = [steps, sampler, cfg_scale].into_iter().flatten().collect();
        if !settings.is_empty() {
            lines.add("exported with", format!("{}, in place of the model's own", settings.join(" ")));
        }
        if let Some(packed) = &manifest.only_packed {
            let precisions = packed.precisions.join(",");
            lines.add("only packs", format!("for --pack {} --precision {precisions}", packed.instructions.join(",")));
        }
        for head in &manifest.variance_heads {
            lines.add("head", format!("for --variance {head}"));
        }
        let millions = manifest.parameters as f64 / 1e6;
        lines.add("weights", format!("{millions:.1} million, hash {}", &manifest.weights_hash[..16]));
        let schedule = &manifest.schedule;
        let curve = match schedule.blur {
            Some(blur) => format!("blurring to {blur} pixels, with cosine"),
            None if schedule.trained_betas.is_some() => "listed".into(),
            None => schedule.beta_schedule.to_string(),
        };
        let steps = schedule.num_train_timesteps;
        lines.add("schedule", format!("{steps} steps of {curve} betas, predicting {}", schedule.prediction_type));
        for assumption in manifest.assumptions() {
            lines.add("assumed", assumption.spelled(flags::spell));
        }
        if !self.fitted_steps.is_empty() {
            let counts: Vec<String> = self.fitted_steps.iter().map(usize::to_string).collect();
            lines.add("fitted for", format!("{} steps", counts.join(", ")));
        }
    }

    fn describe_machine(&self, lines: &mut Lines) {
        let CpuInfo { instructions, available, half, threads, level2_cache_bytes, .. } = &self.cpu;
        lines.add("short names", self.short_names.join(", "));
        lines.add("instructions", format!("{instructions} (available: {})", available.join(", ")));
        lines.add("precision", half.as_ref().map_or("f32".into(), |half| format!("half ({half}) by default, or f32")));
        lines.add("threads", format!("{threads}, each with {} KiB of level-2 cache", level2_cache_bytes / 1024));
        for BackendState { name, works, detail } in &self.backends {
            let state = if *works { "works" } else { "unavailable" };
            lines.add("backend", format!("{name}: {state}: {detail}"));
        }
        for cache in &self.caches {
            lines.add_folder("cache", cache);
        }
    }
}
