//! What to generate.

use anyhow::Result;
use ndarray::{Array2, Array3};
use serde::{Deserialize, Serialize};

use super::array_serde;
use crate::checkpoint::adapter::Adapter;
use crate::error::{Field, require};
use crate::process::Spacing;
use crate::progress::Canceller;
use crate::sampler::{Sampler, SamplerConfig, Variance};

const MOST_IMAGES: usize = 1_000_000;
pub const MOST_ADAPTERS: usize = 64;
const STRONGEST_CONTROL: f64 = 10.0;
/// The most values that are held at once: a gigabyte of them.
pub const MOST_VALUES: usize = 1 << 28;

/// The images to make. Start from `Request::default()`, since fields may be added.
///
/// With serde, a field that is left out has its default, and an array is its `shape` and its row-major `values`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// How many images.
    pub count: usize,
    /// Image `i` gets the noise of `torch.manual_seed(seed + i)`.
    pub seed: u64,
    /// The images' width, if not the one that the model was loaded with.
    pub width: Option<usize>,
    /// The images' height, likewise.
    pub height: Option<usize>,
    /// The exact number of network evaluations for each image. By default it is that of a solver that the
    /// user has tuned, the model's own, 10 for a shipped solver, or the nearest to 20 that the sampler can make.
    pub steps: Option<usize>,
    /// The way from noise to image.
    pub sampler: Sampler,
    /// The time grid, if not the sampler's usual one.
    pub spacing: Option<Spacing>,
    /// The noise that `ddim` and `tcd` (0 by default), or `euler-a` and `sde` (1 by default), add.
    pub eta: Option<f64>,
    /// The degree of the polynomial in `deis`, `deis-rho-ab` or `ipndm` (3 by default).
    pub degree: Option<usize>,
    /// The variance of `ddpm` or `ddim`, if not their usual one.
    pub variance: Option<Variance>,
    /// An image to start from: `[channels, height, width]`, from −1 to 1.
    #[serde(with = "array_serde")]
    pub image: Option<Array3<f32>>,
    /// How far into noise that image is taken, above 0 and up to 1. By default 0.75, or 1 with a mask.
    pub strength: Option<f64>,
    /// The pixels of that image to repaint. The others come back unchanged.
    #[serde(with = "array_serde")]
    pub mask: Option<Array2<bool>>,
    /// What to show, for a model that takes a prompt. It is in the syntax of AUTOMATIC1111's web UI.
    pub prompt: Option<String>,
    /// What guidance steers away from.
    pub negative_prompt: Option<String>,
    /// Whether brackets, `BREAK` and `<lora:…>` in the two prompts are text like any other.
    pub plain_prompt: bool,
    /// The text encoder's layer that is read, counted back from 1 for the last, if not the model's usual one.
    pub clip_skip: Option<usize>,
    /// The picture that the model's ControlNet reads, in the form of `image`.
    #[serde(with = "array_serde")]
    pub control_image: Option<Array3<f32>>,
    /// What the ControlNet's effect is multiplied by. By default 1.
    pub control_strength: Option<f64>,
    /// How closely the prompt is followed, if not as is usual for the model. Up to 1 there is no guidance.
    pub cfg_scale: Option<f64>,
    /// Adapters for this request alone, on top of those that the model was loaded with.
    pub adapters: Vec<Adapter>,
    /// Stops this request and its clones, from any thread, after the evaluation that is running.
    #[serde(skip)]
    pub canceller: Canceller,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            count: 1,
            seed: 42,
            width: None,
            height: None,
            steps: None,
            sampler: Sampler::Auto,
            spacing: None,
            eta: None,
            degree: None,
            variance: None,
            image: None,
            strength: None,
            mask: None,
            prompt: None,
            negative_prompt: None,
            plain_prompt: false,
            clip_skip: None,
            control_image: None,
            control_strength: None,
            cfg_scale: None,
            adapters: Vec::new(),
            canceller: Canceller::default(),
        }
    }
}

impl Request {
    /// Refuses what no model could serve, so that a wrong request need not wait for one to load.
    pub fn check(&self) -> Result<()> {
        let count = self.count;
        require!((1..=MOST_IMAGES).contains(&count), Field::Count, " is {count}, but must be from 1 to {MOST_IMAGES}");
        require!(
            self.image.is_some() || self.strength.is_none() && self.mask.is_none(),
            Field::Strength,
            " and ",
            Field::Mask,
            " need ",
            Field::Image
        );
        require!(self.clip_skip != Some(0), Field::ClipSkip, " is 0, but the last layer is 1");
        if let Some(strength) = self.control_strength {
            require!(self.control_image.is_some(), Field::ControlStrength, " needs ", Field::ControlImage);
            let is_in_range = (0.0..=STRONGEST_CONTROL).contains(&strength);
            require!(is_in_range, Field::ControlStrength, " is {strength}, but must be from 0 to {STRONGEST_CONTROL}");
        }
        let adapters = self.adapters.len();
        require!(adapters <= MOST_ADAPTERS, Field::Adapters, " has {adapters} entries, but may have {MOST_ADAPTERS}");
        require!(
            self.adapters.iter().all(|adapter| adapter.strength.is_finite()),
            Field::Adapters,
            " has a strength that is NaN or infinite"
        );
        self.sampler_config().check()
    }

    pub(super) fn sampler_config(&self) -> SamplerConfig {
        let usual_strength = if self.mask.is_some() { 1.0 } else { 0.75 };
        SamplerConfig {
            sampler: self.sampler,
            steps: self.steps,
            spacing: self.spacing,
            eta: self.eta,
            degree: self.degree,
            variance: self.variance,
            strength: self.image.as_ref().map(|_| self.strength.unwrap_or(usual_strength)),
        }
    }

    /// Refuses a picture or a mask that does not suit images of `shape`.
    pub(super) fn check_shapes(&self, shape: [usize; 3]) -> Result<()> {
        for (field, image) in [(Field::Image, &self.image), (Field::ControlImage, &self.control_image)] {
            let Some(image) = image else { continue };
            let own = image.shape();
            require!(own == shape, field, " has the shape {own:?}, but the request's images have {shape:?}");
            require!(image.iter().all(|value| value.is_finite()), field, " holds NaN or infinity");
        }
        if let Some(mask) = &self.mask {
            let own = mask.shape();
            let size = &shape[1..];
            require!(own == size, Field::Mask, " has the shape {own:?}, but the image's is {size:?}");
            require!(
                mask.iter().any(|&is_repainted| is_repainted),
                Field::Mask,
                " has no light part, so nothing would change; make the part to repaint white"
            );
        }
        Ok(())
    }
}
