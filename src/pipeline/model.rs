//! The library's front door.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ndarray::{Array3, Array4, ArrayView3, ArrayView4};

use super::picture::Grid;
use super::{Hooks, Pipeline, Preview, Request};
use crate::bundle::files;
use crate::error::require;
use crate::{DeviceOptions, Manifest, NotFinite, Progress, ScheduleOptions};

/// The model that the command line uses unless it is given another.
pub const DEFAULT_MODEL: &str = "google/ddpm-cifar10-32";

/// How to load a model. Start from `LoadOptions::default()`, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// The images' width, if not the model's own.
    pub width: Option<usize>,
    /// The images' height, if not the model's own.
    pub height: Option<usize>,
    /// A LoRA adapter to merge into it.
    pub lora: Option<PathBuf>,
    /// An autoencoder to use in place of its own: a diffusers folder or a hub id.
    pub vae: Option<PathBuf>,
    /// Where and how it runs.
    pub device: DeviceOptions,
    /// Changes to its schedule.
    pub schedule: ScheduleOptions,
    /// Who hears how the work goes.
    pub progress: Progress,
}

/// A diffusion model at one image size.
///
/// Threads can share one. Their requests take turns, since each uses all of the model's own threads,
/// so a callback must not call the model that is calling it.
pub struct Model {
    manifest: Manifest,
    shape: [usize; 3],
    pipeline: Mutex<Pipeline>,
}

impl Model {
    /// Opens a bundle, a diffusers or optimum folder, an ONNX file or a hub id. All but a bundle are
    /// exported to the cache on first use.
    pub fn load(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        let pipeline = Pipeline::load(model, options)?;
        Ok(Self { manifest: pipeline.manifest().clone(), shape: pipeline.shape(), pipeline: Mutex::new(pipeline) })
    }

    fn pipeline(&self) -> MutexGuard<'_, Pipeline> {
        // A callback that panics leaves nothing that the next request relies on.
        self.pipeline.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the model's bundle says about it.
    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// The channels, height and width of its images.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The images as `[count, channels, height, width]`, from about −1 to 1 and not clipped.
    pub fn generate(&self, request: &Request) -> Result<Array4<f32>> {
        self.gather(request, Hooks::default())
    }

    /// [`Self::generate`], calling `watcher` for each image after each evaluation. If that breaks,
    /// the request fails with [`Interrupted`](crate::Interrupted), and the model can serve the next.
    pub fn generate_watched(
        &self,
        request: &Request,
        mut watcher: impl FnMut(Preview) -> ControlFlow<()>,
    ) -> Result<Array4<f32>> {
        self.gather(request, Hooks { watcher: Some(&mut watcher), stand_in: None })
    }

    fn gather(&self, request: &Request, hooks: Hooks) -> Result<Array4<f32>> {
        let mut pipeline = self.pipeline();
        let recipe = pipeline.resolve(request, true)?;
        pipeline.gather(&recipe, request, hooks)
    }

    /// Passes each image and its number to `receive`, so that memory does not grow with their count.
    pub fn generate_each(
        &self,
        request: &Request,
        receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        let mut pipeline = self.pipeline();
        let recipe = pipeline.resolve(request, false)?;
        pipeline.follow(&recipe, request, Hooks::default(), receive)
    }

    /// The image that a [`Preview::estimate`] stands for.
    pub fn decode(&self, estimate: ArrayView3<f32>) -> Result<Array3<f32>> {
        let mut pipeline = self.pipeline();
        let shape = pipeline.sample_shape();
        require!(
            estimate.shape() == shape,
            "the estimate has the shape {:?}, but the model's is {shape:?}",
            estimate.shape()
        );
        Ok(Array3::from_shape_vec(self.shape, pipeline.decode(&estimate.iter().copied().collect::<Vec<_>>())?)?)
    }
}

/// Writes images of 1 to 4 channels as one PNG; several make a grid. The file is whole or as it was.
pub fn save_png(images: ArrayView4<f32>, path: impl AsRef<Path>) -> Result<()> {
    let (count, channels, height, width) = images.dim();
    require!(!images.is_empty(), "there is no image to save in {}", path.as_ref().display());
    if !images.iter().all(|value| value.is_finite()) {
        return Err(NotFinite(format!("the images for {} hold NaN or infinity", path.as_ref().display())).into());
    }
    let mut grid = Grid::new(count, [channels, height, width], 1);
    images.outer_iter().enumerate().for_each(|(number, image)| grid.place(number, image));
    files::write_whole(path.as_ref(), |file| grid.write_png(file, &[]))
}
