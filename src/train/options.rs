//! What to train, and how.

use std::path::PathBuf;

use anyhow::Result;
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use crate::error::{Field, require};
use crate::sampler::Variance;

const MOST_ITERATIONS: usize = 100_000_000;
const LARGEST_BATCH: usize = 4096;
const HIGHEST_RANK: usize = 256;

/// The way from image to noise that a network learns to undo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Process {
    /// Noise alone.
    Ddpm,
    /// Blur and noise.
    Blurring,
}

/// A training run. Start from `Training::new`, since fields may be added.
#[derive(Clone, Debug)]
pub struct Training {
    /// A folder of pictures, which may have folders within it.
    pub data: PathBuf,
    /// The folder for the new model; an unfinished run in it is resumed.
    pub output: PathBuf,
    /// Steps of the optimiser.
    pub iterations: usize,
    /// Pictures in each step; a large batch takes more time, but no more memory.
    pub batch_size: usize,
    /// AdamW's rate, by default 0.0001 for all of a trained model's weights and otherwise 0.001.
    pub learning_rate: Option<f64>,
    /// Decides the order of the pictures, the noise and any new weights.
    pub seed: u64,
    /// Train a LoRA adapter of this rank, in a third of the memory. A model that takes a prompt gets one of rank 8 by default.
    pub lora_rank: Option<usize>,
    /// One caption for all pictures, for a model that takes a prompt, in place of a .txt file beside each.
    pub prompt: Option<String>,
    /// Train a new network: tiny, small, or a UNet2DModel's config.json.
    pub from_scratch: Option<PathBuf>,
    /// Train only a head for this variance: `Sn` or `Npr`.
    pub variance: Option<Variance>,
    /// The forward process, if not the model's own.
    pub process: Option<Process>,
    /// The final blur of blurring diffusion in pixels, by default 20.
    pub blur: Option<f64>,
    /// Seconds between checkpoints.
    pub checkpoint_every: f64,
    /// Save and stop at this step, to resume later.
    pub stop_at: Option<usize>,
}

impl Training {
    /// The command line's defaults.
    pub fn new(data: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            data: data.into(),
            output: output.into(),
            iterations: 2000,
            batch_size: 8,
            learning_rate: None,
            seed: 0,
            lora_rank: None,
            prompt: None,
            from_scratch: None,
            variance: None,
            process: None,
            blur: None,
            checkpoint_every: 300.0,
            stop_at: None,
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        check_count(Field::Iterations, Some(self.iterations), MOST_ITERATIONS)?;
        check_count(Field::BatchSize, Some(self.batch_size), LARGEST_BATCH)?;
        check_count(Field::LoraRank, self.lora_rank, HIGHEST_RANK)?;
        check_count(Field::StopAt, self.stop_at, self.iterations)?;
        if let Some(rate) = self.learning_rate {
            require!(rate > 0.0 && rate.is_finite(), Field::LearningRate, " is {rate}, but must be above 0");
        }
        let interval = self.checkpoint_every;
        require!(interval >= 0.0, Field::CheckpointEvery, " is {interval}, but must be 0 or more");
        require!(
            self.blur.is_none() || self.process == Some(Process::Blurring),
            Field::Blur,
            " needs ",
            Field::Process,
            " blurring"
        );
        Ok(())
    }
}

fn check_count(field: Field, count: Option<usize>, most: usize) -> Result<()> {
    if let Some(count) = count {
        require!((1..=most).contains(&count), field, " is {count}, but must be from 1 to {most}");
    }
    Ok(())
}
