//! diffusers' configuration files. What cannot be honoured is refused by name.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value};

use super::scheduler::PipelineClasses;
use crate::bundle::files;

/// What a pipeline has besides its U-Net.
#[derive(Default)]
pub struct Parts {
    /// The autoencoder's folder.
    pub autoencoder: Option<&'static str>,
    pub has_text: bool,
    pub classes: PipelineClasses,
}

/// Reads a `model_index.json`, and refuses a family that is not supported.
pub fn read_pipeline(index: &Path) -> Result<Parts> {
    const FAMILIES: [(&str, &str); 7] = [
        ("transformer", "a diffusion transformer, as FLUX and Stable Diffusion 3 are"),
        ("text_encoder_2", "a model with two text encoders, as SDXL is"),
        ("controlnet", "a ControlNet pipeline"),
        ("image_encoder", "a model that is conditioned on images"),
        ("bert", "a latent model with a BERT text encoder"),
        ("prior", "a model with a prior"),
        ("movq", "a Kandinsky model"),
    ];
    let fields = set_fields(index, &[])?;
    let has = |part: &str| fields.get(part).is_some_and(|class| !class[0].is_null());
    if let Some((_, family)) = FAMILIES.into_iter().find(|(part, _)| has(part)) {
        bail!(
            "{} describes a {}: {family}. fewstep does not run that family; use Stable Diffusion 1 or 2, such as stabilityai/sd-turbo, or run this model with diffusers",
            index.display(),
            class_name(&fields).unwrap_or("pipeline")
        );
    }
    Ok(Parts {
        autoencoder: ["vae_decoder", "vae", "vqvae"].into_iter().find(|part| has(part)),
        has_text: has("text_encoder"),
        classes: PipelineClasses {
            pipeline: class_name(&fields).map(String::from),
            scheduler: fields.get("scheduler").and_then(|class| class[1].as_str()).map(String::from),
        },
    })
}

/// Refuses a field that is set to anything but its value in `usual`. A list is one value for each level.
pub fn require_usual(fields: &Map<String, Value>, usual: &Value) -> Result<()> {
    for (name, value, usual) in fields.iter().filter_map(|(name, value)| Some((name, value, usual.get(name)?))) {
        let is_usual = |value: &Value| value == usual || value.is_number() && value.as_f64() == usual.as_f64();
        ensure!(
            value.as_array().map_or(is_usual(value), |list| list.iter().all(is_usual)),
            "{name} is {value}, and only {usual} is supported"
        );
    }
    Ok(())
}

pub fn check_widths(field: &str, widths: &[usize]) -> Result<()> {
    const MOST_LEVELS: usize = 12;
    const WIDEST: usize = 1 << 16;
    let levels = widths.len();
    ensure!((1..=MOST_LEVELS).contains(&levels), "{field} has {levels} entries, but must have 1 to {MOST_LEVELS}");
    ensure!(widths.iter().all(|width| (1..=WIDEST).contains(width)), "each of {field} must be from 1 to {WIDEST}");
    Ok(())
}

/// A file's fields, less those that are null and not `nullable`.
pub fn set_fields(path: &Path, nullable: &[&str]) -> Result<Map<String, Value>> {
    let mut fields = files::read_json(path)?;
    fields.retain(|name, value| !value.is_null() || nullable.contains(&name.as_str()));
    Ok(fields)
}

pub fn class_name(fields: &Map<String, Value>) -> Option<&str> {
    fields.get("_class_name")?.as_str()
}
