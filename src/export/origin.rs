//! All that a user names to get one bundle: a model, an adapter and an autoencoder.

use std::path::PathBuf;

use anyhow::Result;

use super::checkpoint::Files;
use super::{Source, derive};
use crate::Progress;
use crate::bundle::{Bundle, cache};

#[derive(Clone)]
pub enum Base {
    /// A bundle, a checkpoint or a hub id.
    Model(PathBuf),
    /// A new network, from a preset's name or a `config.json`.
    Untrained { config: PathBuf, seed: u64 },
}

#[derive(Clone)]
pub struct Origin {
    pub base: Base,
    pub lora: Option<PathBuf>,
    pub vae: Option<PathBuf>,
}

impl Origin {
    /// Makes what the cache lacks, and what it has that turns out to be damaged.
    pub fn open(&self, progress: &Progress) -> Result<Bundle> {
        cache::repairing(progress, || {
            let mut bundle = match &self.base {
                Base::Model(model) => Source::find(model)?.bundle(progress)?,
                Base::Untrained { config, seed } => derive::untrained(config, *seed, progress)?,
            };
            if let Some(adapter) = &self.lora {
                bundle = derive::with_adapter(&bundle, adapter, progress)?;
            }
            if let Some(autoencoder) = &self.vae {
                bundle = derive::with_autoencoder(&bundle, autoencoder, progress)?;
            }
            Ok(bundle)
        })
    }

    /// Whether its files are on this machine, so that opening it downloads nothing.
    pub fn is_at_hand(&self) -> bool {
        let has_base = match &self.base {
            Base::Model(model) => Source::find(model).is_ok_and(|source| source.is_at_hand()),
            Base::Untrained { .. } => true,
        };
        has_base && self.lora.iter().all(|path| path.exists()) && self.vae.iter().all(|name| Files::is_at_hand(name))
    }
}
