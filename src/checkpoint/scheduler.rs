//! What a `scheduler_config.json` means.
//!
//! A config keeps the fields of every scheduler that it has been converted from. diffusers reads only those that the
//! class takes, and gives the others that class's own defaults, so the same is done here.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::config::{class_name, require_usual};
use super::pipeline_index::PipelineIndex;
use crate::bundle::{Assumption, Defaults, Manifest};
use crate::files;
use crate::process::{Schedule, ScheduleConfig};
use crate::sampler::Sampler;

/// One of diffusers' schedulers for a model that was trained on a schedule of betas.
struct Class {
    /// Its name, and those of the classes that read the same.
    names: &'static [&'static str],
    /// The fields that decide its result, besides [`BETA_FIELDS`].
    fields: &'static [&'static str],
    betas: DefaultBetas,
    clips_by_default: bool,
    /// Its default for [`FINAL_ALPHA`].
    ends_without_noise: bool,
    /// The sampler that a model with this scheduler was distilled for.
    sampler: Option<Sampler>,
}

enum DefaultBetas {
    Ddpm,
    /// Stable Diffusion's ends, on a straight line.
    KDiffusion,
    StableDiffusion,
}

const BETA_FIELDS: [&str; 5] = ["num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "trained_betas"];
const PREDICTION: &str = "prediction_type";
const OFFSET: &str = "steps_offset";
const ZERO_SNR: &str = "rescale_betas_zero_snr";
const CLIP: &str = "clip_sample";
const CLIP_RANGE: &str = "clip_sample_range";
const THRESHOLDING: &str = "thresholding";
const FINAL_ALPHA: &str = "set_alpha_to_one";
const FLOW: &str = "use_flow_sigmas";
const ORIGINAL_STEPS: &str = "original_inference_steps";

const CLASSES: [Class; 14] = {
    use DefaultBetas::*;
    const fn class(names: &'static [&'static str], betas: DefaultBetas, fields: &'static [&'static str]) -> Class {
        Class { names, fields, betas, clips_by_default: false, ends_without_noise: true, sampler: None }
    }
    [
        Class {
            clips_by_default: true,
            ..class(
                &["DDPM", "DDPMParallel"],
                Ddpm,
                &[PREDICTION, OFFSET, ZERO_SNR, CLIP, CLIP_RANGE, THRESHOLDING, "variance_type"],
            )
        },
        Class {
            clips_by_default: true,
            ..class(
                &["DDIM", "DDIMParallel"],
                Ddpm,
                &[PREDICTION, OFFSET, ZERO_SNR, CLIP, CLIP_RANGE, THRESHOLDING, FINAL_ALPHA],
            )
        },
        Class { clips_by_default: true, ..class(&["RePaint"], Ddpm, &[CLIP]) },
        Class { ends_without_noise: false, ..class(&["PNDM"], Ddpm, &[PREDICTION, OFFSET, FINAL_ALPHA]) },
        class(&["LMSDiscrete"], Ddpm, &[PREDICTION, OFFSET]),
        class(&["EulerDiscrete"], Ddpm, &[PREDICTION, OFFSET, ZERO_SNR, "timestep_type"]),
        class(&["EulerAncestralDiscrete"], Ddpm, &[PREDICTION, OFFSET, ZERO_SNR]),
        class(&["DPMSolverMultistep", "UniPCMultistep"], Ddpm, &[PREDICTION, OFFSET, ZERO_SNR, THRESHOLDING, FLOW]),
        class(&["DEISMultistep", "SASolver"], Ddpm, &[PREDICTION, OFFSET, THRESHOLDING, FLOW]),
        class(&["DPMSolverSinglestep"], Ddpm, &[PREDICTION, THRESHOLDING, FLOW]),
        class(&["HeunDiscrete"], KDiffusion, &[PREDICTION, OFFSET, CLIP, CLIP_RANGE]),
        class(&["KDPM2Discrete", "KDPM2AncestralDiscrete", "DPMSolverSDE"], KDiffusion, &[PREDICTION, OFFSET]),
        Class {
            sampler: Some(Sampler::Lcm),
            ..class(
                &["LCM"],
                StableDiffusion,
                &[PREDICTION, OFFSET, ZERO_SNR, CLIP, CLIP_RANGE, THRESHOLDING, ORIGINAL_STEPS, "timestep_scaling"],
            )
        },
        Class {
            sampler: Some(Sampler::Tcd),
            ..class(&["TCD"], StableDiffusion, &[PREDICTION, OFFSET, ZERO_SNR, ORIGINAL_STEPS])
        },
    ]
};

impl Class {
    fn named(name: &str) -> Result<&'static Self> {
        let short = name.trim_start_matches("Flax").strip_suffix("Scheduler").unwrap_or_default();
        CLASSES.iter().find(|class| class.names.contains(&short)).with_context(|| {
            format!("its class is {name}, and only schedulers for a model trained on a schedule of betas are supported")
        })
    }

    /// Where its defaults are not those of [`ScheduleConfig`].
    fn defaults(&self) -> Map<String, Value> {
        let mut fields = Map::new();
        fields.insert(CLIP.into(), self.clips_by_default.into());
        fields.insert(FINAL_ALPHA.into(), self.ends_without_noise.into());
        if !matches!(self.betas, DefaultBetas::Ddpm) {
            fields.insert("beta_start".into(), 0.00085.into());
            fields.insert("beta_end".into(), 0.012.into());
        }
        if matches!(self.betas, DefaultBetas::StableDiffusion) {
            fields.insert("beta_schedule".into(), "scaled_linear".into());
        }
        fields
    }
}

pub struct Scheduler {
    pub schedule: ScheduleConfig,
    /// The way to sample, for a class that stands for a distilled model.
    pub defaults: Option<Defaults>,
}

impl Scheduler {
    /// Gives a model these settings, in place of what was assumed about its schedule.
    pub fn apply_to(self, manifest: &mut Manifest) {
        manifest.schedule = self.schedule;
        manifest.defaults = self.defaults.or(manifest.defaults.take());
        manifest.assumed.retain(|assumption| {
            !assumption.is_about_schedule() && !matches!(assumption, Assumption::ProbedPrediction(_))
        });
    }
}

pub fn read(path: &Path, index: &PipelineIndex) -> Result<Scheduler> {
    let fields = files::read_json(path)?;
    interpret(fields, index).with_context(|| format!("cannot use the schedule in {}", path.display()))
}

fn interpret(stored: Map<String, Value>, index: &PipelineIndex) -> Result<Scheduler> {
    let own = Class::named(class_name(&stored).unwrap_or("DDPMScheduler"))?;
    // diffusers makes the class that the index names, whichever the config does.
    let named = index.class_of("scheduler").map_or(Ok(own), Class::named)?;
    // These two pipelines convert whatever scheduler they are given.
    let class = match index.pipeline_class() {
        Some("DDIMPipeline") => Class::named("DDIMScheduler")?,
        Some("PNDMPipeline") => Class::named("PNDMScheduler")?,
        _ => named,
    };
    let is_read = |name: &str| BETA_FIELDS.contains(&name) || class.fields.contains(&name);
    if class_name(&stored).is_none() && !stored.keys().any(|name| is_read(name)) {
        bail!("it has none of a scheduler's fields; fetch it again");
    }
    let has_betas = stored.get("trained_betas").is_some_and(Value::is_array);
    let mut fields = class.defaults();
    for (name, value) in stored.into_iter().filter(|(name, _)| is_read(name)) {
        // NaN and infinity are read as null. A default in their place would be another model's noise levels.
        let is_needed = name == "num_train_timesteps" || name.starts_with("beta_") && !has_betas;
        ensure!(!(value.is_null() && is_needed), "{name} is null, NaN or infinite; give it the value of the training");
        if !value.is_null() {
            fields.insert(name, value);
        }
    }
    require_usual(&fields, &json!({THRESHOLDING: false, FLOW: false}))?;
    // Such a network is told a quarter of ln ρ in place of a timestep.
    if fields.get(PREDICTION).is_some_and(|prediction| prediction == "v_prediction") {
        require_usual(&fields, &json!({"timestep_type": "discrete"}))?;
    }
    let schedule: ScheduleConfig = files::parse(fields)?;
    Schedule::new(schedule.clone())?;
    Ok(Scheduler { schedule, defaults: class.sampler.map(Defaults::distilled) })
}
