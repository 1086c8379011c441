//! Writes a bundle's U-Net back as the diffusers model that it came from.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::bundle::Bundle;
use crate::bundle::names::CONFIG;
use crate::checkpoint::safetensors::{self, Entry};
use crate::error::{Field, message};
use crate::export::checkpoint_shape;
use crate::files::{self, PartialFolder};
use crate::process::ScheduleConfig;
use crate::tensor::PlainTensor;

pub fn write_diffusers(bundle: &Bundle, schedule: &ScheduleConfig, destination: &Path) -> Result<()> {
    let manifest = bundle.manifest();
    let config_path = bundle.folder().join(CONFIG);
    ensure!(
        config_path.exists(),
        "{} has no {CONFIG}, so diffusers could not rebuild it; export its diffusers checkpoint again, and train from that",
        manifest.name
    );
    ensure!(schedule.blur.is_none(), message!("diffusers has no scheduler for ", Field::Process, " blurring"));
    files::require_free(destination)?;
    let staging = PartialFolder::new(files::parent(destination)).with_context(|| files::cannot_write(destination))?;
    let write_json = |file: &str, value: &Value| {
        let path = staging.path().join(file);
        std::fs::create_dir_all(files::parent(&path)).with_context(|| files::cannot_write(destination))?;
        files::write_bytes(&path, format!("{value:#}\n"))
    };

    // Only a model that makes pixels is a whole pipeline without its other networks.
    let is_pipeline = manifest.components.len() == 1;
    if is_pipeline {
        let index = json!({
            "_class_name": "DDPMPipeline", "unet": ["diffusers", "UNet2DModel"], "scheduler": ["diffusers", "DDPMScheduler"],
        });
        write_json("model_index.json", &index)?;
        let mut scheduler = serde_json::to_value(schedule)?;
        scheduler["_class_name"] = json!("DDPMScheduler");
        write_json("scheduler/scheduler_config.json", &scheduler)?;
    }
    let unet_folder = if is_pipeline { "unet/" } else { "" };
    let mut config: Value = files::read_json(&config_path)?.into();
    let [_, height, width] = manifest.sample_shape;
    config["sample_size"] = if height == width { json!(height) } else { json!([height, width]) };
    write_json(&format!("{unet_folder}{CONFIG}"), &config)?;

    let has_linear_projections = config["use_linear_projection"] == true;
    let weights = bundle.denoiser().weights()?;
    let plain: Vec<PlainTensor> = weights.iter().map(|(_, tensor)| PlainTensor::new(tensor)).collect();
    let entries = weights.iter().zip(&plain).map(|((name, tensor), plain)| {
        let shape = match *tensor.shape() {
            [outputs, inputs, 1, 1] if has_linear_projections && name.contains(".proj_") => vec![outputs, inputs],
            _ => checkpoint_shape(name, tensor.shape()),
        };
        Entry { key: name.into(), dtype: plain.dtype, shape, bytes: &plain.bytes }
    });
    let path = staging.path().join(format!("{unet_folder}diffusion_pytorch_model.safetensors"));
    safetensors::write(&path, entries.collect(), &[])?;
    staging.keep_as(destination)
}
