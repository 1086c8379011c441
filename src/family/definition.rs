//! What a kind of model must say about itself.

use anyhow::Result;

use super::prompt::Chunk;
use crate::bundle::{BundleWriter, Defaults, Input, Manifest, TextEncoder};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::embedding::Embedding;
use crate::error::{Message, require};
use crate::process::ScheduleConfig;
use crate::progress::Progress;

/// What an image is to show, or not to show.
#[derive(Clone)]
pub struct Condition<'a> {
    pub prompt: Option<&'a str>,
    /// What an error calls the prompt: a field, or a caption's file.
    pub subject: Message,
    pub is_negative: bool,
    /// Whether brackets and `BREAK` are text like any other.
    pub is_plain: bool,
    /// The most chunks that the prompt may fill.
    pub most_chunks: usize,
    pub clip_skip: Option<usize>,
    pub embeddings: &'a [Embedding],
    /// The guidance scale in use.
    pub cfg_scale: Option<f64>,
    /// The height and width of the image that the networks make.
    pub image_size: [usize; 2],
}

/// A condition that has been checked, and that no network has seen yet.
#[derive(Clone, Default)]
pub struct Prepared {
    /// For each text encoder. There are none where the context is zeros.
    pub prompts: Vec<TokenisedPrompt>,
    /// The chunks that the context is to have. A prompt with fewer is padded with empty ones.
    pub chunks: usize,
    /// The numbers of the condition's embeddings that the prompt calls.
    pub called_embeddings: Vec<usize>,
    /// The denoiser's inputs that need no encoder.
    pub inputs: Conditioning,
}

#[derive(Clone)]
pub struct TokenisedPrompt {
    pub encoder: TextEncoder,
    pub chunks: Vec<Chunk>,
    /// The marks before and after a chunk's own tokens.
    pub start_id: u32,
    pub end_id: u32,
    pub clip_skip: usize,
}

impl TokenisedPrompt {
    /// The `len` ids that the encoder is given for a chunk.
    pub fn ids(&self, chunk: &Chunk, len: usize) -> Vec<u32> {
        let mut ids = vec![self.start_id];
        ids.extend(chunk.iter().map(|token| token.id));
        ids.push(self.end_id);
        ids.resize(len, self.encoder.pad_id);
        ids
    }
}

/// Values by the name of their port.
pub type Conditioning = Vec<Input<'static>>;

/// What a family may use of a session to make its conditioning.
pub trait Encoders {
    fn manifest(&self) -> &Manifest;

    fn progress(&self) -> &Progress;

    /// A text's ids, with its end marks, from the tokenizer in this file of the bundle.
    fn tokenise(&mut self, file: &str, text: &str) -> Result<Vec<u32>>;

    /// Runs one of the bundle's components, and returns its outputs under their ports' names.
    fn run(&mut self, component: &str, inputs: &[Input]) -> Result<Conditioning>;
}

/// A line of `fewstep info`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fact {
    /// A word or two.
    pub label: &'static str,
    /// The rest of the line.
    pub text: String,
}

/// A kind of model. The provided methods are those of a model that takes no conditioning.
pub trait Family: Sync {
    /// What manifests call it. It is stored, so it never changes.
    fn name(&self) -> &'static str;

    // From a checkpoint to a bundle.

    /// Whether the checkpoint is of this kind, from its small files alone.
    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool>;

    /// Asks for every file that [`Self::build`] reads, which downloads it and makes its changes count. All configs
    /// are checked before any weights are asked for, so that a refusal costs no large download.
    fn locate(&self, checkpoint: &Checkpoint) -> Result<()>;

    /// Writes the components, and describes them. The manifest's name and family are filled in afterwards.
    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest>;

    // Conditioning.

    /// Whether it takes a prompt, and with that a guidance scale.
    fn takes_prompt(&self) -> bool {
        false
    }

    /// The cheap part of conditioning, such as tokenising. It refuses what the model cannot take, before any network runs.
    fn prepare(&self, condition: &Condition, _encoders: &mut dyn Encoders) -> Result<Prepared> {
        let subject = condition.subject.clone();
        require!(condition.prompt.is_none(), subject, " needs a model that takes a prompt, which this one does not");
        Ok(Prepared::default())
    }

    /// From what [`Self::prepare`] made to the denoiser's inputs, other than the sample and the timestep.
    fn encode(&self, prepared: &Prepared, _encoders: &mut dyn Encoders) -> Result<Conditioning> {
        Ok(prepared.inputs.clone())
    }

    /// Whether what [`Self::encode`] made is so far from the usual that 16 bits would spoil the image.
    fn needs_f32(&self, _conditioning: &Conditioning) -> bool {
        false
    }

    /// Varied prompts for `tune` to learn under and `bench` to time with.
    fn example_prompts(&self) -> &'static [&'static str] {
        &[]
    }

    // Defaults.

    /// How it is sampled, unless the checkpoint's scheduler or the catalogue says otherwise.
    fn defaults(&self) -> Option<Defaults> {
        None
    }

    /// Changes what its pipelines change in any scheduler that they are given.
    fn adjust_schedule(&self, _schedule: &mut ScheduleConfig) {}

    /// Sets all else that was concluded from a probed prediction, which an option may since have changed.
    fn follow_prediction(&self, _manifest: &mut Manifest) {}

    /// What its latents are multiplied by, for a KL autoencoder whose file does not say.
    fn latent_scale(&self) -> f32 {
        1.0
    }

    /// The rank of the adapter that `finetune` trains, for a model that is too large to train whole.
    fn lora_rank(&self) -> Option<usize> {
        None
    }

    /// Whether `finetune` trains or adapts the denoiser's tensor of this name.
    fn is_trained(&self, _tensor: &str) -> bool {
        true
    }

    /// What `info` says of a model beyond what all have.
    fn facts(&self, _manifest: &Manifest) -> Vec<Fact> {
        Vec::new()
    }
}
