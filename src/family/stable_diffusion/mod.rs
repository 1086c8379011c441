//! Stable Diffusion 1 and 2 and their distillations: a U-Net on latents that attends to one CLIP text encoder.

use anyhow::{Context, Result, ensure};

use super::common::clip::{self, ClipConfig};
use super::common::unet_pipeline::{self, UNetPipeline};
use super::common::weights_file::{Size, WeightsFile};
use super::definition::{Condition, Conditioning, Encoders, Fact, Family};
use crate::bundle::names::{TEXT_ENCODER, TOKENIZER, TOKENS};
use crate::bundle::{BundleWriter, Defaults, Input, Manifest, Text};
use crate::checkpoint::tokenizer::{self, TokenizerFiles};
use crate::checkpoint::{Checkpoint, PipelineIndex};
use crate::error::require;
use crate::process::ScheduleConfig;
use crate::progress::Progress;

/// Far more than any prompt that fits; a longer one is refused before it is tokenised.
const LONGEST_PROMPT_BYTES: usize = 1 << 16;
/// The marks before and after a prompt's own tokens.
const END_MARKS: usize = 2;
/// A context comes from a norm, so its values are of the order of 1, with a few at some tens. The denoiser's layers
/// are chosen for that. Values past this can make cross-attention too sharp for 16 bits.
const LARGEST_USUAL_CONTEXT: f32 = 128.0;

pub struct StableDiffusion;

struct Parts {
    pipeline: UNetPipeline,
    clip: ClipConfig,
    clip_weights: WeightsFile,
    tokenizer: TokenizerFiles,
}

impl Parts {
    fn locate(checkpoint: &Checkpoint) -> Result<Self> {
        let pipeline = UNetPipeline::read_configs(checkpoint)?;
        let clip = ClipConfig::read(&checkpoint.require("text_encoder/config.json")?)?;
        ensure!(
            pipeline.context_width() == Some(clip.hidden_size),
            "the text encoder's hidden_size is not the U-Net's cross_attention_dim; check that the two belong together"
        );
        let tokenizer = TokenizerFiles::locate(checkpoint, "tokenizer")?;
        pipeline.locate_weights(checkpoint)?;
        let clip_weights = WeightsFile::locate(checkpoint, "text_encoder/", "model", Size::Large)?;
        Ok(Self { pipeline, clip, clip_weights, tokenizer })
    }
}

impl Family for StableDiffusion {
    fn name(&self) -> &'static str {
        "stable-diffusion"
    }

    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let index = PipelineIndex::of(checkpoint)?;
        Ok(index.has("text_encoder") && unet_pipeline::other_kind(&index).is_none())
    }

    fn locate(&self, checkpoint: &Checkpoint) -> Result<()> {
        Parts::locate(checkpoint).map(drop)
    }

    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        let parts = Parts::locate(checkpoint)?;
        let tokenizer = tokenizer::read(&parts.tokenizer)?;
        writer.add_file(TOKENIZER, &serde_json::to_vec(&tokenizer.json)?)?;
        let tokens = tokenizer.length.unwrap_or(usize::MAX).clamp(END_MARKS, parts.clip.max_position_embeddings);
        let text_encoder =
            clip::write(&parts.clip, &parts.clip_weights, tokens, writer.component(TEXT_ENCODER)?, progress)?;
        let mut manifest = parts.pipeline.build(checkpoint, writer, progress)?;
        manifest.set_component(text_encoder);
        manifest.text = Some(Text { tokens, width: parts.clip.hidden_size, pad_id: tokenizer.pad_id });
        Ok(manifest)
    }

    fn takes_prompt(&self) -> bool {
        true
    }

    fn prepare(&self, condition: &Condition, encoders: &mut dyn Encoders) -> Result<Conditioning> {
        let text = encoders.manifest().text.clone().context("the model's manifest has no `text`; export it again")?;
        let prompt = condition.prompt.unwrap_or_default();
        let subject = || condition.subject.clone();
        let room = text.tokens - END_MARKS;
        let bytes = prompt.len();
        require!(
            bytes <= LONGEST_PROMPT_BYTES,
            subject(),
            " has {bytes} bytes, but this model reads {room} tokens; shorten it"
        );
        let mut ids = encoders.tokenise(TOKENIZER, prompt)?;
        let count = ids.len().saturating_sub(END_MARKS);
        require!(count <= room, subject(), " has {count} tokens, but this model reads {room}; shorten it");
        ids.resize(text.tokens, text.pad_id);
        Ok(vec![Input::integers(TOKENS, ids.into_iter().map(i64::from).collect::<Vec<_>>())])
    }

    fn encode(&self, prepared: &Conditioning, encoders: &mut dyn Encoders) -> Result<Conditioning> {
        // The text encoder's output has the name of the denoiser's input.
        encoders.run(TEXT_ENCODER, prepared)
    }

    fn needs_f32(&self, conditioning: &Conditioning) -> bool {
        let is_unusual =
            |input: &Input| input.values.to_floats().iter().any(|value| value.abs() > LARGEST_USUAL_CONTEXT);
        conditioning.iter().any(is_unusual)
    }

    fn example_prompts(&self) -> &'static [&'static str] {
        &[
            "a photograph of a woman's face, in window light",
            "a harbour town at dawn, oil on canvas",
            "a fox in deep snow",
            "a bowl of fruit on a wooden table",
            "a crowded street at night, neon signs",
            "a pencil drawing of a castle",
            "a blue sky over a flat desert",
            "a cartoon robot, flat colours",
        ]
    }

    fn defaults(&self) -> Option<Defaults> {
        Some(Defaults::default())
    }

    fn adjust_schedule(&self, schedule: &mut ScheduleConfig) {
        schedule.steps_offset = 1;
        // Latents have no range to be clipped to.
        schedule.clip_sample = false;
    }

    fn lora_rank(&self) -> Option<usize> {
        Some(8)
    }

    /// Attention's projections, as in diffusers' training scripts.
    fn is_trained(&self, tensor: &str) -> bool {
        tensor.contains(".to_")
    }

    fn facts(&self, manifest: &Manifest) -> Vec<Fact> {
        let (Some(text), Some(defaults)) = (&manifest.text, &manifest.defaults) else { return Vec::new() };
        let Defaults { steps, sampler, cfg_scale } = defaults;
        let room = text.tokens - END_MARKS;
        let text = format!("up to {room} tokens; by default {steps} steps of {sampler} at a guidance of {cfg_scale}");
        vec![Fact { label: "prompt", text }]
    }
}
