//! What runs a model. Its steps are in `resolve.rs`, `conditioning.rs`, `run.rs` and `latent.rs`.

use std::sync::Arc;

use anyhow::Result;

use super::adapters;
use super::loaded::LoadedModel;
use super::networks::{Networks, Variant};
use crate::backend::{Device, DeviceOptions, Network};
use crate::bundle::names::DENOISER;
use crate::bundle::tables::Tables;
use crate::bundle::{Bundle, Manifest, Signature};
use crate::checkpoint::adapter::WeightChanges;
use crate::family::Encoders;
use crate::progress::Progress;
use crate::sampler::Variance;

/// One pool of threads and the compiled networks of a [`Model`](crate::Model), which serve one request after another.
///
/// A network is compiled when a request first needs it, and kept until one needs it at another size. On the CPU back
/// end it takes other adapters as it runs. A request that fails or is cancelled leaves the session usable.
pub struct Session {
    pub(super) model: Arc<LoadedModel>,
    pub(super) networks: Networks,
}

fn own_variant(model: &LoadedModel) -> Variant {
    Variant {
        files: model.files.clone(),
        adapters: model.adapters.clone(),
        size: model.size,
        chunks: 1,
        needs_f32: false,
        canceller: None,
    }
}

impl Session {
    pub(crate) fn new(model: Arc<LoadedModel>, device: DeviceOptions, progress: Progress) -> Result<Self> {
        let networks = Networks::new(own_variant(&model), Device::new(device)?, progress);
        Ok(Self { model, networks })
    }

    /// Frees the text and image encoders, which are otherwise kept for the next request. A program that makes one
    /// request lowers its peak memory by calling this after [`Self::resolve`].
    pub fn release_encoders(&mut self) {
        self.networks.release_encoders();
    }

    /// Goes back to the model as it was loaded, without what a request has changed.
    pub(crate) fn select_own_variant(&mut self) {
        self.networks.select(own_variant(&self.model));
    }

    pub(crate) fn model(&self) -> &LoadedModel {
        &self.model
    }

    // The rest is about the variant that is selected.

    pub(crate) fn bundle(&self) -> &Bundle {
        self.networks.bundle()
    }

    pub(crate) fn manifest(&self) -> &Manifest {
        self.bundle().manifest()
    }

    /// The shape of what is denoised: latents, or else images.
    pub(crate) fn sample_shape(&self) -> [usize; 3] {
        self.networks.variant().size.sample_shape
    }

    pub(crate) fn sample_len(&self) -> usize {
        self.sample_shape().iter().product()
    }

    /// That of the images that the networks make, before any cropping.
    pub(crate) fn image_shape(&self) -> [usize; 3] {
        self.manifest().image_shape(self.sample_shape())
    }

    pub(crate) fn device(&self) -> &DeviceOptions {
        &self.networks.device().options
    }

    pub(crate) fn progress(&self) -> &Progress {
        self.networks.progress()
    }

    pub(crate) fn tables(&self) -> Tables {
        adapters::tables(
            self.bundle(),
            &self.networks.variant().adapters,
            self.sample_shape(),
            self.model.schedule.config(),
        )
    }

    /// What changes when an adapter or its strength does.
    pub(crate) fn adapters_key(&self) -> Option<String> {
        let adapters = &self.networks.variant().adapters;
        (!adapters.adapters().is_empty()).then(|| adapters.key())
    }

    /// What the adapters do to the denoiser's weights.
    pub(crate) fn denoiser_changes(&self) -> WeightChanges {
        self.networks.variant().adapters.changes(DENOISER)
    }

    /// Checks all the weights now, for work that reads them without a network.
    pub(crate) fn check_weights(&mut self) -> Result<()> {
        self.networks.read(Bundle::check_weights)
    }

    pub(crate) fn denoiser_signature(&self, head: Option<Variance>) -> Result<Signature> {
        self.manifest().denoiser_signature(self.sample_shape(), self.networks.variant().chunks, head)
    }

    /// The denoiser, started for `count` images at a time unless it is already running.
    pub(crate) fn denoiser(&mut self, count: usize, head: Option<Variance>) -> Result<&mut dyn Network> {
        let signature = self.denoiser_signature(head)?;
        self.networks.get(DENOISER, signature, count)
    }

    /// How a folder of pictures is read for this model.
    #[cfg(feature = "photo")]
    pub(crate) fn read_options(&self, decoding: crate::picture::Decoding) -> crate::picture::ReadOptions {
        let threads = if self.device().low_memory { 1 } else { self.device().thread_count() };
        crate::picture::ReadOptions { shape: self.image_shape(), decoding, threads }
    }
}
