//! The second half of a request: its images are denoised a group at a time, and decoded one by one.

use std::ops::Range;

use anyhow::Result;
use ndarray::{Array3, Array4, ArrayView3, Axis};

use super::guided_denoiser::GuidedDenoiser;
use super::preview::{WatchedDenoiser, Watcher};
use super::request::Request;
use super::resolve::{Inpainting, ResolvedRequest};
use super::session::Session;
use crate::backend::{Network, Precision};
use crate::bundle::Input;
use crate::bundle::names::MASKED_LATENT;
use crate::error::{Field, NotFinite, message, require};
use crate::progress::{Progress, Stage};
use crate::sampler::{Executor, Generator};

/// The most images that are denoised together, and the most pixels in them.
const GROUP_IMAGES: usize = 16;
const GROUP_PIXELS: usize = 1 << 18;

impl Session {
    /// The images as `[count, channels, height, width]`, from about −1 to 1 and not clipped.
    pub fn generate(&mut self, request: &Request) -> Result<Array4<f32>> {
        self.gather(request, None)
    }

    pub(super) fn gather(&mut self, request: &Request, watcher: Option<&mut Watcher>) -> Result<Array4<f32>> {
        let resolved = self.resolve(request)?;
        resolved.check_fits_at_once()?;
        let [channels, height, width] = resolved.shape();
        let mut images = Array4::zeros((request.count, channels, height, width));
        self.run(&resolved, watcher, |number, image| {
            images.index_axis_mut(Axis(0), number).assign(&image);
            Ok(())
        })?;
        Ok(images)
    }

    /// The precision that a request runs in, which is never [`Precision::Auto`]. This starts the denoiser.
    pub fn precision(&mut self, resolved: &ResolvedRequest) -> Result<Precision> {
        self.select_resolved(resolved)?;
        Ok(self.denoiser(group_size(resolved), resolved.head())?.precision())
    }

    /// Makes a request's images, and passes each with its number to `receive`, so that memory does not grow with
    /// their count. `watcher` sees each image after each evaluation; if it breaks, the request fails with
    /// [`Interrupted`](crate::Interrupted).
    pub fn run(
        &mut self,
        resolved: &ResolvedRequest,
        watcher: Option<&mut Watcher>,
        receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        self.run_on(None, resolved, watcher, receive)
    }

    /// [`Self::run`], where `stand_in` may take the denoiser's place. Training shows its own progress meanwhile.
    pub(crate) fn run_on(
        &mut self,
        mut stand_in: Option<&mut dyn Network>,
        resolved: &ResolvedRequest,
        mut watcher: Option<&mut Watcher>,
        mut receive: impl FnMut(usize, ArrayView3<f32>) -> Result<()>,
    ) -> Result<()> {
        self.select_resolved(resolved)?;
        let progress = self.progress().clone();
        let sample_len = self.sample_len();
        let group_size = group_size(resolved);
        let mut executor = Executor::new(&resolved.plan, resolved.init_latent.as_ref(), sample_len, group_size);
        let mut has_noted_range = false;
        for first in (0..resolved.count).step_by(group_size) {
            let numbers = first..resolved.count.min(first + group_size);
            let group = Group { resolved, numbers: numbers.clone(), progress: &progress, is_shown: stand_in.is_none() };
            let network: &mut dyn Network = match &mut stand_in {
                Some(network) => &mut **network,
                None => self.denoiser(group_size, resolved.head())?,
            };
            let samples = group.denoise(&mut executor, network, watcher.as_deref_mut())?;
            for (number, sample) in numbers.zip(samples.chunks_exact(sample_len)) {
                let mut image = self.decode_sample(sample)?;
                if let Some(inpainting) = &resolved.inpainting {
                    restore_unmasked(&mut image, inpainting);
                }
                let image = image.view();
                receive(number, image)?;
                if !has_noted_range && let Some(fault) = resolved.fault_of_range(image) {
                    progress.note(fault);
                    has_noted_range = true;
                }
            }
        }
        Ok(())
    }

    fn select_resolved(&mut self, resolved: &ResolvedRequest) -> Result<()> {
        require!(std::sync::Arc::ptr_eq(&resolved.model, &self.model), "the request was resolved for another model");
        self.networks.select(resolved.variant.clone());
        // The session that resolved it may have had another precision.
        self.switch_to_f32_for(&resolved.guidance.conditioning);
        if let Some(negative) = &resolved.guidance.negative {
            self.switch_to_f32_for(&negative.conditioning);
        }
        Ok(())
    }
}

fn group_size(resolved: &ResolvedRequest) -> usize {
    let [_, height, width] = resolved.shape();
    (GROUP_PIXELS / (height * width)).clamp(1, GROUP_IMAGES).min(resolved.count)
}

/// An autoencoder changes every pixel a little.
fn restore_unmasked(image: &mut Array3<f32>, inpainting: &Inpainting) {
    let originals = inpainting.image.iter().zip(inpainting.mask.iter().cycle());
    for (pixel, (&original, &is_repainted)) in image.iter_mut().zip(originals) {
        if !is_repainted {
            *pixel = original;
        }
    }
}

/// Images that are denoised together.
struct Group<'a> {
    resolved: &'a ResolvedRequest,
    numbers: Range<usize>,
    progress: &'a Progress,
    is_shown: bool,
}

impl Group<'_> {
    fn denoise<'e>(
        &self,
        executor: &'e mut Executor,
        network: &mut dyn Network,
        watcher: Option<&mut Watcher>,
    ) -> Result<&'e [f32]> {
        let resolved = self.resolved;
        let shape = resolved.variant.size.sample_shape;
        let precision = network.precision();
        let mut generators: Vec<Generator> =
            self.numbers.clone().map(|number| Generator::new(resolved.seed.wrapping_add(number as u64))).collect();
        let mut guided =
            GuidedDenoiser::new(network, shape.iter().product(), &resolved.guidance, resolved.variances.as_ref());
        executor.start(&mut guided, &mut generators)?;
        // diffusers draws these after the start noise.
        if let Some(masked_latent) = &resolved.masked_latent {
            guided.set_own_input(Input::floats(MASKED_LATENT, masked_latent.draw_each(&mut generators)));
        }
        let mut denoiser = WatchedDenoiser {
            denoiser: &mut guided,
            watcher,
            plan: &resolved.plan,
            shape,
            first_image: self.numbers.start,
            evaluations: 0,
        };
        self.report(0)?;
        let samples = executor.finish(&mut denoiser, &mut generators, |step| self.report(step + 1));
        samples.map_err(|error| with_remedy(error, precision))
    }

    /// Fails if the request is cancelled.
    fn report(&self, evaluations: usize) -> Result<()> {
        if self.is_shown {
            let steps = self.resolved.steps();
            let done = self.numbers.start * steps + evaluations * self.numbers.len();
            self.progress.advance(Stage::Sample, done, self.resolved.count * steps);
        }
        self.progress.check()
    }
}

fn with_remedy(error: anyhow::Error, precision: Precision) -> anyhow::Error {
    let what = match error.downcast() {
        Ok(NotFinite(what)) => what,
        Err(other) => return other,
    };
    let remedy = match precision {
        Precision::F32 => message!("check the model's weights and schedule"),
        _ => message!("try ", Field::Precision, " f32"),
    };
    NotFinite(message!(what, ", in {precision} precision; ", remedy)).into()
}
