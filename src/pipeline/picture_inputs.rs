//! What a request's pictures become: the latent to start from, and the denoiser's inputs for inpainting and control.

use anyhow::Result;
use ndarray::{Array2, Array3, Zip, s};

use super::request::Request;
use super::session::Session;
use super::size::extended;
use crate::bundle::Input;
use crate::bundle::names::{CONTROL, CONTROL_ENCODER, CONTROL_STRENGTH, IMAGE, MASK, MASKED_LATENT};
use crate::error::{Field, require};
use crate::family::Conditioning;
use crate::sampler::InitLatent;

/// What the denoiser is told under both prompts.
#[derive(Default)]
pub struct PictureInputs {
    pub conditioning: Conditioning,
    /// For an inpainting denoiser. The conditioning has its mean, in place of which each image may draw its own.
    pub masked_latent: Option<InitLatent>,
}

impl Session {
    /// Whether the denoiser is itself told what to repaint, so that the sampler need not hold the rest in place.
    pub(super) fn is_for_inpainting(&self) -> bool {
        self.manifest().denoiser_input(MASK).is_some()
    }

    /// Refuses pictures that do not suit the model.
    pub(crate) fn check_pictures(&self, request: &Request) -> Result<()> {
        let has_control_net = self.manifest().denoiser_input(CONTROL).is_some();
        let has_control_image = request.control_image.is_some();
        require!(has_control_net || !has_control_image, Field::ControlImage, " needs ", Field::ControlNet);
        require!(has_control_image || !has_control_net, Field::ControlNet, " needs ", Field::ControlImage);
        request.check_shapes(self.networks.variant().size.image_shape)
    }

    fn made_size(&self) -> [usize; 2] {
        let [_, height, width] = self.image_shape();
        [height, width]
    }

    pub(super) fn init_latent(&mut self, image: &Array3<f32>, mask: Option<&Array2<bool>>) -> Result<InitLatent> {
        let size = self.made_size();
        let factor = self.manifest().factor();
        // A latent pixel is repainted if any pixel that it stands for is.
        let inpaint_mask = mask.filter(|_| !self.is_for_inpainting()).map(|mask| {
            let mask = extended(mask.view(), size);
            mask.exact_chunks((factor, factor))
                .into_iter()
                .map(|square| square.iter().any(|&is_repainted| is_repainted))
                .collect()
        });
        let encoded = self.encode_image(extended(image.view(), size).iter().copied().collect())?;
        Ok(InitLatent { inpaint_mask, ..encoded })
    }

    pub(crate) fn picture_inputs(&mut self, request: &Request) -> Result<PictureInputs> {
        let mut inputs =
            if self.is_for_inpainting() { self.inpainting_inputs(request)? } else { PictureInputs::default() };
        if let Some(picture) = &request.control_image {
            let pixels: Vec<f32> = extended(picture.view(), self.made_size()).iter().copied().collect();
            let control = self.networks.run_for(CONTROL_ENCODER, Input::floats(IMAGE, pixels), CONTROL)?;
            let strength = request.control_strength.unwrap_or(1.0) as f32;
            inputs
                .conditioning
                .extend([Input::floats(CONTROL, control), Input::floats(CONTROL_STRENGTH, vec![strength])]);
        }
        Ok(inputs)
    }

    /// Without a mask, everything is repainted.
    fn inpainting_inputs(&mut self, request: &Request) -> Result<PictureInputs> {
        let size = self.made_size();
        let mut masked = Array3::zeros(self.image_shape());
        let mut mask = Array2::from_elem(size, true);
        if let (Some(image), Some(own_mask)) = (&request.image, &request.mask) {
            masked = extended(image.view(), size);
            mask = extended(own_mask.view(), size);
            // Such a network was trained on pictures that are grey where it is to paint.
            Zip::from(&mut masked).and_broadcast(&mask).for_each(|pixel, &is_repainted| {
                if is_repainted {
                    *pixel = 0.0;
                }
            });
        }
        // Its masks were scaled by taking one pixel of each square.
        let factor = self.manifest().factor();
        let small_mask: Vec<f32> = mask.slice(s![..;factor, ..;factor]).iter().copied().map(f32::from).collect();
        let masked_latent = self.encode_image(masked.iter().copied().collect())?;
        let conditioning =
            vec![Input::floats(MASK, small_mask), Input::floats(MASKED_LATENT, masked_latent.mean.clone())];
        Ok(PictureInputs { conditioning, masked_latent: Some(masked_latent) })
    }
}
