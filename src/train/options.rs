//! What to train, and how.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use crate::Variance;
use crate::error::require;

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
#[cfg_attr(feature = "cli", derive(clap::Args))]
pub struct Training {
    /// A folder of pictures, which may have folders within it
    #[cfg_attr(feature = "cli", arg(long, value_name = "DIR"))]
    pub data: PathBuf,
    /// The folder for the new model; an unfinished run in it is resumed
    #[cfg_attr(feature = "cli", arg(short, long, value_name = "DIR"))]
    pub output: PathBuf,
    /// Steps of the optimiser
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = 2000))]
    pub iterations: usize,
    /// Pictures in each step; a large batch takes more time, but no more memory
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = 8))]
    pub batch_size: usize,
    /// AdamW's rate [default: 0.0001 for all weights, otherwise 0.001]
    #[cfg_attr(feature = "cli", arg(long, value_name = "F", allow_negative_numbers = true))]
    pub learning_rate: Option<f64>,
    /// Decides the order of the pictures, the noise and any new weights
    #[cfg_attr(feature = "cli", arg(short, long, default_value_t = 0))]
    pub seed: u64,
    /// Train a LoRA adapter of this rank, in a third of the memory [default: 8 for a model that takes a prompt]
    #[cfg_attr(feature = "cli", arg(long, value_name = "R"))]
    pub lora_rank: Option<usize>,
    /// One caption for all pictures, for a model that takes a prompt [default: a .txt file beside each]
    #[cfg_attr(feature = "cli", arg(short, long, value_name = "TEXT"))]
    pub prompt: Option<String>,
    /// Train a new network: tiny, small, or a UNet2DModel's config.json
    #[cfg_attr(feature = "cli", arg(long, value_name = "CONFIG"))]
    pub from_scratch: Option<PathBuf>,
    /// Train only a head for `generate --variance`: sn or npr
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub variance: Option<Variance>,
    /// The forward process [default: the model's own]
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub process: Option<Process>,
    /// The final blur of --process blurring, in pixels [default: 20]
    #[cfg_attr(feature = "cli", arg(long, value_name = "F", allow_negative_numbers = true))]
    pub blur: Option<f64>,
    /// Seconds between checkpoints
    #[cfg_attr(feature = "cli", arg(long, value_name = "SECONDS", default_value_t = 300.0))]
    pub checkpoint_every: f64,
    /// Save and stop at this step, to resume later
    #[cfg_attr(feature = "cli", arg(long, value_name = "N"))]
    pub stop_at: Option<usize>,
}

/// What a resumed run must share with the run that it continues.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The hashes of the first weights and of the pictures as they are read.
    pub model: String,
    pub data: String,
    pub size: [usize; 3],
    pub schedule: crate::ScheduleConfig,
    pub batch_size: usize,
    pub seed: u64,
    pub lora_rank: Option<usize>,
    pub variance: Option<Variance>,
}

impl Identity {
    /// The option in which two runs differ.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let checks = [
            (self.seed == other.seed, "--seed"),
            (self.variance == other.variance, "--variance"),
            (self.model == other.model, "--model"),
            (self.size == other.size, "--width or --height"),
            (self.data == other.data, "--data"),
            (self.schedule.process() == other.schedule.process(), "--process or schedule"),
            (self.batch_size == other.batch_size, "--batch-size"),
            (self.lora_rank == other.lora_rank, "--lora-rank"),
        ];
        checks.into_iter().find_map(|(same, option)| (!same).then_some(option))
    }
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
        let counts = [
            ("--iterations", Some(self.iterations), MOST_ITERATIONS),
            ("--batch-size", Some(self.batch_size), LARGEST_BATCH),
            ("--lora-rank", self.lora_rank, HIGHEST_RANK),
            ("--stop-at", self.stop_at, self.iterations),
        ];
        for (option, count, most) in counts.into_iter().filter_map(|(option, count, most)| Some((option, count?, most)))
        {
            require!((1..=most).contains(&count), "{option} is {count}, but must be from 1 to {most}");
        }
        let (rate, interval) = (self.peak_rate(), self.checkpoint_every);
        require!(rate > 0.0 && rate.is_finite(), "--learning-rate is {rate}, but must be above 0");
        require!(interval >= 0.0, "--checkpoint-every is {interval}, but must be 0 or more");
        let modes = [self.lora_rank.is_some(), self.from_scratch.is_some(), self.variance.is_some()];
        require!(
            modes.iter().filter(|&&chosen| chosen).count() <= 1,
            "give only one of --lora-rank, --from-scratch and --variance"
        );
        require!(
            self.variance != Some(Variance::Analytic),
            "--variance analytic is estimated, not trained; use `fewstep tune --variance analytic`"
        );
        require!(self.blur.is_none() || self.process == Some(Process::Blurring), "--blur needs --process blurring");
        Ok(())
    }

    fn peak_rate(&self) -> f64 {
        let starts_anew = self.lora_rank.is_some() || self.from_scratch.is_some() || self.variance.is_some();
        self.learning_rate.unwrap_or(if starts_anew { 1e-3 } else { 1e-4 })
    }

    /// The learning rate at a step, counted from 1: a warm-up, and then constant. The moving average
    /// takes the place of a decay.
    pub(super) fn rate(&self, step: usize) -> f64 {
        self.peak_rate() * (step as f64 / (self.iterations / 10).clamp(1, 100) as f64).min(1.0)
    }
}
