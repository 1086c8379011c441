//! A picture's settings in the layout of AUTOMATIC1111's web UI, which galleries and other programs read: the prompt,
//! then a line for the negative prompt, and last a line of `Name: value` pairs.

use anyhow::Result;

use fewstep::{Adapter, Backend, Model, Precision, Request, ResolvedRequest};

const NEGATIVE: &str = "Negative prompt:";

/// What all the pictures of one run have in common.
pub struct Parameters {
    /// Whole lines, or nothing.
    prompts: String,
    steps: usize,
    pairs: Vec<String>,
}

impl Parameters {
    pub fn new(
        model: &Model,
        request: &Request,
        resolved: &ResolvedRequest,
        backend: Backend,
        precision: Precision,
    ) -> Result<Self> {
        let tags: String = request.adapters.iter().map(tag).collect();
        let line = |prompt: &String| format!("{}\n", escaped(&format!("{prompt}{tags}")));
        let mut prompts = request.prompt.as_ref().map_or(String::new(), line);
        if let Some(negative) = request.negative_prompt.as_deref().filter(|negative| !negative.is_empty()) {
            prompts += &format!("{NEGATIVE} {}\n", escaped(negative));
        }
        let config = resolved.sampler();
        let manifest = model.manifest();
        let [_, height, width] = resolved.shape();
        let mut pairs = vec![format!("Sampler: {}", config.sampler)];
        pairs.extend(config.spacing.map(|spacing| format!("Spacing: {spacing}")));
        pairs.extend(config.eta.map(|eta| format!("Eta: {eta}")));
        pairs.extend(config.degree.map(|degree| format!("Degree: {degree}")));
        pairs.extend(config.variance.map(|variance| format!("Variance: {variance}")));
        pairs.extend(resolved.cfg_scale().map(|scale| format!("CFG scale: {scale}")));
        pairs.extend(config.strength.map(|strength| format!("Denoising strength: {strength}")));
        pairs.extend(request.clip_skip.map(|skip| format!("Clip skip: {skip}")));
        if request.plain_prompt {
            pairs.push("Emphasis: None".into());
        }
        pairs.push(format!("Size: {width}x{height}"));
        pairs.push(format!("Model: {}", quoted(&manifest.name)?));
        pairs.push(format!("Model hash: {}", &manifest.weights_hash[..16]));
        if model.has_other_process() {
            pairs.push(format!("Schedule: {}", quoted(&serde_json::to_string(model.schedule())?)?));
        }
        pairs.push(format!("Backend: {backend}"));
        pairs.push(format!("Precision: {precision}"));
        pairs.push(format!("Version: fewstep {}", env!("CARGO_PKG_VERSION")));
        Ok(Self { prompts, steps: resolved.steps(), pairs })
    }

    /// For a picture of `count` images from `seed` on.
    pub fn text(&self, seed: u64, count: usize) -> String {
        format!("{}Steps: {}, Seed: {seed}, Batch size: {count}, {}", self.prompts, self.steps, self.pairs.join(", "))
    }
}

/// Galleries look for adapters in the prompt.
fn tag(adapter: &Adapter) -> String {
    format!(" <lora:{}:{}>", adapter.path.file_stem().unwrap_or_default().display(), adapter.strength)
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
