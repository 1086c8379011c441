//! A picture's settings in the layout of AUTOMATIC1111's web UI, which galleries and other programs read: the prompt,
//! then a line for the negative prompt, and last a line of `Name: value` pairs.

use anyhow::Result;

use crate::pipeline::{Pipeline, Recipe};
use crate::{Precision, Request};

const NEGATIVE: &str = "Negative prompt:";

/// What all the pictures of one run have in common.
pub struct Parameters {
    /// Whole lines, or nothing.
    prompts: String,
    steps: usize,
    pairs: Vec<String>,
}

impl Parameters {
    pub fn new(model: &Pipeline, request: &Request, recipe: &Recipe, precision: Precision) -> Result<Self> {
        let mut prompts = request.prompt.as_deref().map_or(String::new(), |prompt| format!("{}\n", escaped(prompt)));
        if let Some(negative) = request.negative_prompt.as_deref().filter(|negative| !negative.is_empty()) {
            prompts += &format!("{NEGATIVE} {}\n", escaped(negative));
        }
        let choices = recipe.choices;
        let manifest = model.manifest();
        let [_, height, width] = model.shape();
        let mut pairs = vec![format!("Sampler: {}", choices.sampler)];
        pairs.extend(choices.spacing.map(|spacing| format!("Spacing: {spacing}")));
        pairs.extend(choices.eta.map(|eta| format!("Eta: {eta}")));
        pairs.extend(choices.degree.map(|degree| format!("Degree: {degree}")));
        pairs.extend(choices.variance.map(|variance| format!("Variance: {variance}")));
        pairs.extend(recipe.cfg_scale.map(|scale| format!("CFG scale: {scale}")));
        pairs.extend(choices.strength.map(|strength| format!("Denoising strength: {strength}")));
        pairs.push(format!("Size: {width}x{height}"));
        pairs.push(format!("Model: {}", quoted(&manifest.name)?));
        pairs.push(format!("Model hash: {}", &manifest.weights_hash[..16]));
        if model.schedule().config().process() != manifest.schedule.process() {
            pairs.push(format!("Schedule: {}", quoted(&serde_json::to_string(model.schedule().config())?)?));
        }
        pairs.push(format!("Backend: {}", model.device().backend));
        pairs.push(format!("Precision: {precision}"));
        pairs.push(format!("Version: fewstep {}", env!("CARGO_PKG_VERSION")));
        Ok(Self { prompts, steps: recipe.plan.levels.len(), pairs })
    }

    /// For a picture of `count` images from `seed` on.
    pub fn text(&self, seed: u64, count: usize) -> String {
        format!("{}Steps: {}, Seed: {seed}, Batch size: {count}, {}", self.prompts, self.steps, self.pairs.join(", "))
    }
}

/// The layout has no quoting for prompts. A space before the colon hides a label from readers, and changes no token.
/// A PNG's text cannot hold a zero byte.
fn escaped(prompt: &str) -> String {
    prompt.replace(NEGATIVE, "Negative prompt :").replace("Steps:", "Steps :").replace('\0', " ")
}

/// A value that could be taken for more pairs is a JSON string.
fn quoted(text: &str) -> Result<String> {
    let is_plain = !text.contains(|letter: char| ",:\"".contains(letter) || letter.is_control());
    Ok(if is_plain { text.into() } else { serde_json::to_string(text)? })
}
