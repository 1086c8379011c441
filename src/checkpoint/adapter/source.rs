//! An adapter as a caller names it, and the way to its file.

use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::file::{self, AdapterFile, PEFT_CONFIG};
use crate::checkpoint::location::Location;
use crate::checkpoint::lookup::Checkpoint;
use crate::progress::Progress;

/// The names that diffusers and PEFT give an adapter's tensors in a folder.
const USUAL_FILES: [&str; 4] =
    ["adapter_model.safetensors", "pytorch_lora_weights.safetensors", "adapter_model.bin", "pytorch_lora_weights.bin"];

/// A LoRA, LoCon, DoRA, LoHa or LoKr adapter, and how much of it to apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Adapter {
    /// Its file, the folder that PEFT or diffusers saved it in, or its hub id.
    pub path: PathBuf,
    /// What its change is multiplied by.
    #[serde(default = "full_strength")]
    pub strength: f32,
}

fn full_strength() -> f32 {
    1.0
}

impl Adapter {
    /// At a strength of 1.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), strength: full_strength() }
    }

    /// The same adapter at another strength.
    pub fn with_strength(self, strength: f32) -> Self {
        Self { strength, ..self }
    }

    /// A hash that changes when its file or its PEFT config does, but not with its path or its strength. It takes one
    /// quick pass over the file, which is downloaded if need be.
    pub fn key(&self) -> Result<String> {
        self.open(&Progress::default())?.key()
    }

    /// Whether it would be opened without a download.
    pub(crate) fn is_at_hand(&self) -> bool {
        Location::parse(&self.path)
            .is_ok_and(|location| location.is_at_hand(&|checkpoint| locate(checkpoint).map(drop)))
    }

    pub(super) fn open(&self, progress: &Progress) -> Result<AdapterFile> {
        let checkpoint = Location::parse(&self.path)?.fetch(progress, &|checkpoint| locate(checkpoint).map(drop))?;
        AdapterFile::open(&locate(&checkpoint)?)
    }
}

/// The file of its tensors. PEFT's config is asked for too, so that a download puts it beside them.
fn locate(checkpoint: &Checkpoint) -> Result<PathBuf> {
    if let Some(path) = checkpoint.single_file() {
        return Ok(path.into());
    }
    let Some(path) = checkpoint.find_first(&USUAL_FILES)? else {
        if checkpoint.find("model_index.json")?.is_some() {
            bail!("it is a whole checkpoint, not an adapter; give it as the model");
        }
        bail!("it has neither {} nor {}; name the adapter's file", USUAL_FILES[0], USUAL_FILES[1])
    };
    if file::has_peft_name(&path) {
        checkpoint.find_usual(&[PEFT_CONFIG])?;
    }
    Ok(path)
}
