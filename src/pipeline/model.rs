//! A loaded model, as a program holds it.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ndarray::{Array3, Array4, ArrayView3};

use super::loaded::{self, LoadedModel};
use super::model_files::{Base, Change};
use super::model_source::ModelSource;
use super::options::LoadOptions;
use super::preview::Preview;
use super::request::Request;
use super::resolve::find_solver;
use super::session::Session;
use super::{adapters, embeddings};
use crate::backend::DeviceOptions;
use crate::bundle::{Manifest, cache};
use crate::checkpoint::adapter::Adapter;
use crate::process::ScheduleConfig;
use crate::progress::Progress;

/// The model that the command line uses unless it is given another.
pub const DEFAULT_MODEL: &str = "google/ddpm-cifar10-32";
/// The model that it uses for a prompt.
pub const DEFAULT_PROMPT_MODEL: &str = "IDKiro/sdxs-512-dreamshaper";

/// A diffusion model: its manifest, graphs and weights. No request changes it.
///
/// Its `generate` methods share one [`Session`], so requests from several threads take turns, and a callback must
/// not call them again. [`Self::session`] makes a session that is the caller's own.
pub struct Model {
    loaded: Arc<LoadedModel>,
    device: DeviceOptions,
    progress: Progress,
    shared_session: Mutex<Session>,
}

impl Model {
    /// Opens a bundle, a diffusers or optimum folder, a single-file checkpoint, an ONNX file, a hub id or the short
    /// name of a [`KnownModel`](crate::KnownModel). All but a bundle are exported to the cache on first use.
    pub fn load(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        let loaded = Arc::new(LoadedModel::open(Base::Model(model.as_ref().into()), &options)?);
        let LoadOptions { device, progress, .. } = options;
        let shared_session = Session::new(Arc::clone(&loaded), device.clone(), progress.clone())?;
        Ok(Self { loaded, device, progress, shared_session: Mutex::new(shared_session) })
    }

    /// Whether all the files that [`Self::load`] would read are on this machine.
    pub fn is_at_hand(model: impl AsRef<Path>, options: &LoadOptions) -> bool {
        let has_base = ModelSource::find(model.as_ref()).is_ok_and(|source| source.is_at_hand());
        let has_adapters = adapters::named_in(options).iter().all(Adapter::is_at_hand);
        let has_embeddings = options.embeddings.iter().all(|name| embeddings::is_at_hand(name));
        has_base && has_adapters && has_embeddings && loaded::changes(options).iter().all(Change::is_at_hand)
    }

    /// A new session, with the device and the progress that the model was loaded with.
    pub fn session(&self) -> Result<Session> {
        self.session_on(self.device.clone(), self.progress.clone())
    }

    /// A new session with its own options. Sessions share the mapped weights, and each has its own threads.
    pub fn session_on(&self, device: DeviceOptions, progress: Progress) -> Result<Session> {
        Session::new(Arc::clone(&self.loaded), device, progress)
    }

    /// What the model's bundle says about it.
    pub fn manifest(&self) -> &Manifest {
        self.loaded.manifest()
    }

    /// Its schedule, with the changes that it was loaded with.
    pub fn schedule(&self) -> &ScheduleConfig {
        self.loaded.schedule.config()
    }

    /// Whether those changes give it other noise levels, or another prediction, than its manifest does.
    pub fn has_other_process(&self) -> bool {
        self.schedule().process() != self.manifest().schedule.process()
    }

    /// The channels, height and width of its images, for a request that names no size.
    pub fn shape(&self) -> [usize; 3] {
        self.loaded.size.image_shape
    }

    /// A hash that changes when any of its files does, when a release exports them otherwise, or with the adapters
    /// that it was loaded with and their strengths.
    pub fn key(&self) -> Result<String> {
        let key = self.loaded.files.bundle().key()?;
        if !self.loaded.has_adapters() {
            return Ok(key);
        }
        Ok(cache::key(&[key.as_bytes(), self.loaded.adapters.key().as_bytes()]))
    }

    /// The [`ResolvedRequest::solver_key`](crate::ResolvedRequest::solver_key) that a fitted solver for these
    /// settings would now have, at the model's usual size.
    pub fn solver_key(&self, steps: usize, cfg_scale: Option<f64>) -> Result<Option<String>> {
        let model = &self.loaded;
        let solver = find_solver(&model.tables(), &model.schedule, model.size.sample_shape, steps, cfg_scale)?;
        Ok(solver.map(|solver| solver.key))
    }

    fn shared_session(&self) -> MutexGuard<'_, Session> {
        // A callback that panics leaves nothing that the next request relies on.
        self.shared_session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The images as `[count, channels, height, width]`, from about −1 to 1 and not clipped.
    pub fn generate(&self, request: &Request) -> Result<Array4<f32>> {
        self.shared_session().generate(request)
    }

    /// [`Self::generate`], calling `watcher` for each image after each evaluation. If that breaks,
    /// the request fails with [`Interrupted`](crate::Interrupted), and the model can serve the next.
    pub fn generate_watched(
        &self,
        request: &Request,
        mut watcher: impl FnMut(Preview) -> ControlFlow<()>,
    ) -> Result<Array4<f32>> {
        self.shared_session().gather(request, Some(&mut watcher))
    }

    /// Passes each image and its number to `receive`, so that memory does not grow with their count.
    pub fn generate_each(
        &self,
        request: &Request,
        receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        let mut session = self.shared_session();
        let resolved = session.resolve(request)?;
        session.run(&resolved, None, receive)
    }

    /// The image that a [`Preview::estimate`] stands for.
    pub fn decode(&self, estimate: ArrayView3<f32>) -> Result<Array3<f32>> {
        self.shared_session().decode(estimate)
    }
}
