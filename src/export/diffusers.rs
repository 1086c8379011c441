//! Writes a bundle back as the diffusers pipeline that it came from.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::tensors::{self, checkpoint_shape};
use crate::bundle::{Bundle, CONFIG, files};
use crate::process::ScheduleConfig;

pub fn write(bundle: &Bundle, schedule: &ScheduleConfig, destination: &Path) -> Result<()> {
    let (manifest, config) = (bundle.manifest(), bundle.folder().join(CONFIG));
    ensure!(
        config.exists(),
        "{} has no {CONFIG}, so diffusers could not rebuild it; export its diffusers checkpoint again, and train from that",
        manifest.name
    );
    ensure!(schedule.blur.is_none(), "diffusers has no scheduler for --process blurring");
    files::require_free(destination)?;
    let staging =
        files::PartialFolder::new(files::parent(destination)).with_context(|| files::cannot_write(destination))?;
    let write_json = |file: &str, value: Value| {
        let path = staging.path().join(file);
        std::fs::create_dir_all(files::parent(&path)).with_context(|| files::cannot_write(destination))?;
        files::write_whole(&path, |file| Ok(writeln!(file, "{value:#}")?))
    };
    let [mut config, mut scheduler] = [files::read_json(&config)?.into(), serde_json::to_value(schedule)?];
    let [_, height, width] = manifest.sample_shape;
    config["sample_size"] = if height == width { json!(height) } else { json!([height, width]) };
    scheduler["_class_name"] = json!("DDPMScheduler");
    // Only a model that makes pixels is a whole pipeline without its other networks.
    let unet = if bundle.networks().count() == 1 { "unet/" } else { "" };
    if !unet.is_empty() {
        let index = json!({"_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"]});
        write_json("model_index.json", index)?;
        write_json("scheduler/scheduler_config.json", scheduler)?;
    }
    let is_linear = config["use_linear_projection"] == true;
    let shape_of = |name: &str, shape: &[usize]| match *shape {
        [outputs, inputs, 1, 1] if is_linear && name.contains(".proj_") => vec![outputs, inputs],
        _ => checkpoint_shape(name, shape),
    };
    write_json(&format!("{unet}{CONFIG}"), config)?;
    let weights = bundle.denoiser().weights()?;
    let named = weights.shapes().map(|(name, shape)| (name.to_owned(), shape_of(name, shape), weights.values(name)));
    tensors::write(&staging.path().join(format!("{unet}diffusion_pytorch_model.safetensors")), named.collect(), &[])?;
    staging.keep_as(destination)
}
