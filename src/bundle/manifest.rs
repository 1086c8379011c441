//! What a bundle says about its model.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::assumption::Assumption;
use super::names::{self, DECODER, DENOISER, IMAGE, PREDICTION, SAMPLE};
use super::ports::{self, Port, Ports, Sizes};
use super::preset::{OnlyPacked, Preset};
use super::signature::Signature;
use crate::error::{Field, Message, invalid, message};
use crate::picture::LONGEST_SIDE;
use crate::process::{Schedule, ScheduleConfig};
use crate::progress::Progress;
use crate::sampler::{Sampler, Variance};

pub const FORMAT_VERSION: u64 = 4;
const MOST_CHANNELS: usize = 1024;
const WIDEST_TEXT: usize = 1 << 14;

/// What a bundle says about its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the bundle format that it was stored in.
    pub format_version: u64,
    /// The hub id, or the name of the file or folder, that the model came from.
    pub name: String,
    /// The kind of model, which decides how it is conditioned.
    pub family: String,
    /// The channels, height and width of the images that it was trained on.
    pub sample_shape: [usize; 3],
    /// What a height or width must be a multiple of. Absent if the graph takes one size only.
    pub size_multiple: Option<usize>,
    /// The number of the denoiser's weights.
    pub parameters: usize,
    /// The hash that tables and training runs know the model by, which is that of the denoiser's weights.
    pub weights_hash: String,
    /// Its networks by name. There is always a `denoiser`.
    pub components: BTreeMap<String, ComponentInfo>,
    /// The forward process that it was trained on.
    pub schedule: ScheduleConfig,
    /// The variances that its denoiser has a head for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variance_heads: Vec<Variance>,
    /// Its autoencoder, if it denoises latents. `sample_shape` and `size_multiple` are then theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latent: Option<Latent>,
    /// How it reads a prompt, if it takes one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Text>,
    /// How a model that takes a prompt, or a distilled one, is meant to be sampled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Defaults>,
    /// The settings that it was exported with.
    #[serde(default, skip_serializing_if = "Preset::is_empty")]
    pub preset: Preset,
    /// Present if it has no weights but its packs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_packed: Option<OnlyPacked>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) assumed: Vec<Assumption>,
}

/// What a bundle says about one of its networks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ComponentInfo {
    /// The BLAKE3 of the weights' names and values.
    pub weights_hash: String,
    /// Its inputs and outputs.
    #[serde(flatten)]
    pub ports: Ports,
}

/// A component that has been written, and is yet to be entered in a manifest.
pub struct WrittenComponent {
    pub name: String,
    pub info: ComponentInfo,
    pub parameters: usize,
}

/// What a bundle says about its autoencoder.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Latent {
    /// The channels of the images.
    pub image_channels: usize,
    /// Pixels along the side of one latent pixel.
    pub factor: usize,
    /// What the encoder's output is multiplied by for the denoiser.
    pub scale: f32,
    /// Whether the encoder gives log-variances after its means.
    pub has_variance: bool,
    /// Whether latents are moved to their nearest codes before they are decoded.
    pub is_quantised: bool,
}

/// What a bundle says about its prompts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Text {
    /// The length of one chunk of a prompt, with its two end marks.
    pub tokens: usize,
    /// The channels of each token's encoding.
    pub width: usize,
    /// The token that pads.
    pub pad_id: u32,
    /// The encoders whose outputs stand side by side in the context. Where none is listed, there is one, which
    /// takes nothing but tokens.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub encoders: Vec<TextEncoder>,
    /// Whether the lack of a negative prompt is a context of zeros, and not that of an empty prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub zeros_without_negative: bool,
}

/// What a bundle says about one of its text encoders.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TextEncoder {
    /// Its component.
    pub component: String,
    /// The file of its tokenizer.
    pub tokenizer: String,
    /// The token that pads.
    pub pad_id: u32,
    /// The channels of each token's encoding.
    pub width: usize,
    /// The layers that a clip skip counts back from.
    pub layers: usize,
    /// The least clip skip that it has the layers for.
    pub least_clip_skip: usize,
    /// The clip skip that the model was trained with.
    pub clip_skip: usize,
}

/// The settings for a request that leaves them open, where there is no fitted solver.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Defaults {
    /// The evaluations for each image.
    pub steps: usize,
    /// The way from noise to image.
    pub sampler: Sampler,
    /// The guidance scale.
    pub cfg_scale: f64,
    /// The one timestep that the model works at, if it was distilled for no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only_timestep: Option<usize>,
}

impl Default for Defaults {
    /// Higher orders are unstable under strong guidance (Lu et al. 2022).
    fn default() -> Self {
        Self { steps: 20, sampler: Sampler::DpmMultistep2, cfg_scale: 7.5, only_timestep: None }
    }
}

impl Defaults {
    /// Fails if the model cannot start from a picture.
    pub fn check_takes_image(&self) -> Result<()> {
        let Some(timestep) = self.only_timestep else { return Ok(()) };
        Err(invalid!(
            "this model works only at timestep {timestep}, on pure noise, so it cannot start from ",
            Field::Image,
            "; use ",
            Field::Model,
            " sd-turbo, which can"
        ))
    }

    /// For a model that was distilled for this sampler, with its guidance built in.
    pub(crate) fn distilled(sampler: Sampler) -> Self {
        Self { steps: 4, sampler, cfg_scale: 1.0, only_timestep: None }
    }
}

impl Manifest {
    /// For a model with only a denoiser, on DDPM's schedule. It has no name or family yet.
    pub(crate) fn new(sample_shape: [usize; 3], size_multiple: Option<usize>, denoiser: WrittenComponent) -> Self {
        let mut manifest = Self {
            format_version: FORMAT_VERSION,
            name: String::new(),
            family: String::new(),
            sample_shape,
            size_multiple,
            parameters: 0,
            weights_hash: String::new(),
            components: BTreeMap::new(),
            schedule: ScheduleConfig::default(),
            variance_heads: Vec::new(),
            latent: None,
            text: None,
            defaults: None,
            preset: Preset::default(),
            only_packed: None,
            assumed: Vec::new(),
        };
        manifest.set_component(denoiser);
        manifest
    }

    pub(crate) fn set_component(&mut self, written: WrittenComponent) {
        if written.name == DENOISER {
            self.weights_hash = written.info.weights_hash.clone();
            self.parameters = written.parameters;
        }
        self.components.insert(written.name, written.info);
    }

    /// What fewstep has had to guess about the model, and how to say otherwise.
    pub fn assumptions(&self) -> impl Iterator<Item = Message> {
        self.assumed.iter().map(Assumption::note)
    }

    pub(crate) fn note_assumptions(&self, progress: &Progress) {
        self.assumptions().for_each(|note| progress.note(note));
    }

    /// Whether it gets lean packs, which are a fraction of the size and a little slower.
    pub(crate) fn is_large(&self) -> bool {
        self.parameters >= 100_000_000
    }

    pub(crate) fn lacks_autoencoder(&self) -> bool {
        self.assumed.contains(&Assumption::MissingAutoencoder)
    }

    /// Fails if it needs an autoencoder from elsewhere.
    pub(crate) fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.lacks_autoencoder(),
            message!("cannot use ", self.name.clone(), ": ", Assumption::MissingAutoencoder.note())
        );
        Ok(())
    }

    /// Pixels along the side of one pixel of a sample.
    pub(crate) fn factor(&self) -> usize {
        self.latent.as_ref().map_or(1, |latent| latent.factor)
    }

    /// The channels, height and width of the image that a sample of this shape becomes.
    pub fn image_shape(&self, sample_shape: [usize; 3]) -> [usize; 3] {
        let [channels, height, width] = sample_shape;
        let image_channels = self.latent.as_ref().map_or(channels, |latent| latent.image_channels);
        [image_channels, height.saturating_mul(self.factor()), width.saturating_mul(self.factor())]
    }

    /// The denoiser's input of this name, if it has one.
    pub(crate) fn denoiser_input(&self, name: &str) -> Option<&Port> {
        let inputs = &self.components.get(DENOISER)?.ports.inputs;
        inputs.iter().map(|input| &input.port).find(|port| port.name == name)
    }

    fn sizes(&self, sample_shape: [usize; 3], chunks: usize) -> Sizes {
        let [_, height, width] = sample_shape;
        let [_, image_height, image_width] = self.image_shape(sample_shape);
        let mut sizes = Sizes::from([
            (ports::SAMPLE_HEIGHT, height),
            (ports::SAMPLE_WIDTH, width),
            (ports::IMAGE_HEIGHT, image_height),
            (ports::IMAGE_WIDTH, image_width),
        ]);
        if let Some(text) = &self.text {
            sizes.insert(ports::TOKEN_COUNT, text.tokens.saturating_mul(chunks));
        }
        sizes
    }

    /// A component's ports for samples of this shape and a prompt of one chunk. The variance heads are left out.
    pub(crate) fn signature(&self, component: &str, sample_shape: [usize; 3]) -> Result<Signature> {
        self.signature_at(component, &self.sizes(sample_shape, 1), None)
    }

    /// The denoiser's ports for a prompt of this many chunks, with one of the variance heads if that is wanted.
    pub(crate) fn denoiser_signature(
        &self,
        sample_shape: [usize; 3],
        chunks: usize,
        head: Option<Variance>,
    ) -> Result<Signature> {
        self.signature_at(DENOISER, &self.sizes(sample_shape, chunks), head)
    }

    fn signature_at(&self, component: &str, sizes: &Sizes, wanted: Option<Variance>) -> Result<Signature> {
        let missing = || format!("this model has no {component} network; export a checkpoint that has one");
        let info = self.components.get(component).with_context(missing)?;
        let mut signature =
            Signature::new(&info.ports, sizes).with_context(|| format!("cannot run the {component} network"))?;
        for &head in self.variance_heads.iter().filter(|&&head| Some(head) != wanted) {
            signature.outputs.retain(|output| output.name != names::head_output(head));
        }
        Ok(signature)
    }

    /// What the side of an image that the networks make is a multiple of.
    pub(crate) fn side_multiple(&self) -> usize {
        self.size_multiple.unwrap_or(1).saturating_mul(self.factor())
    }

    /// Why the network cannot work at this height or width, if it cannot. The message calls the side `subject`.
    pub(crate) fn fault_of_side(&self, subject: impl Into<Message>, side: usize) -> Option<Message> {
        let multiple = self.side_multiple();
        if !(1..=LONGEST_SIDE).contains(&side) {
            Some(message!(subject, " is {side}, but must be from 1 to {LONGEST_SIDE}"))
        } else if !side.is_multiple_of(multiple) {
            Some(message!(subject, " is {side}, but this model needs a multiple of {multiple}"))
        } else {
            None
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.format_version > 0, "format_version is 0");
        self.check_sizes()?;
        self.check_components()?;
        ensure!(
            self.defaults.as_ref().is_none_or(|defaults| defaults.sampler != Sampler::Fitted),
            "the default sampler is not a stock one"
        );
        Schedule::new(self.schedule.clone()).map(drop)
    }

    fn check_sizes(&self) -> Result<()> {
        let [channels, ..] = self.sample_shape;
        ensure!(
            (1..=MOST_CHANNELS).contains(&channels),
            "the images have {channels} channels, but must have 1 to {MOST_CHANNELS}"
        );
        if let Some(latent) = &self.latent {
            let has_sizes =
                (1..=MOST_CHANNELS).contains(&latent.image_channels) && (1..=LONGEST_SIDE).contains(&latent.factor);
            ensure!(has_sizes && latent.scale.is_normal(), "latent is out of range");
        }
        if let Some(text) = &self.text {
            let has_sizes = (2..=LONGEST_SIDE).contains(&text.tokens) && (1..=WIDEST_TEXT).contains(&text.width);
            ensure!(has_sizes, "text is out of range");
            for encoder in &text.encoders {
                let file = Path::new(&encoder.tokenizer);
                ensure!(file.file_name() == Some(file.as_os_str()), "a tokenizer lies outside the folder");
                let skips = encoder.least_clip_skip.max(1)..=encoder.layers;
                let has_sizes = (1..=text.width).contains(&encoder.width) && skips.contains(&encoder.clip_skip);
                ensure!(has_sizes, "one of text.encoders is out of range");
            }
        }
        let [_, height, width] = self.image_shape(self.sample_shape);
        match [height, width].into_iter().find_map(|side| self.fault_of_side("the sample size", side)) {
            Some(fault) => Err(anyhow::Error::msg(fault)),
            None => Ok(()),
        }
    }

    /// Checks that the ports which the pipeline itself fills and reads have the shapes that the manifest states.
    fn check_components(&self) -> Result<()> {
        ensure!(blake3::Hash::from_hex(&self.weights_hash).is_ok(), "weights_hash is not 64 hexadecimal digits");
        for name in self.components.keys() {
            // The name is also that of its files.
            let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            ensure!(is_plain && !name.is_empty(), "a component's name is `{name}`, but must be letters, digits and _");
        }
        let denoiser = self.signature(DENOISER, self.sample_shape)?;
        ensure!(self.components[DENOISER].weights_hash == self.weights_hash, "weights_hash is not the denoiser's");
        for port in [denoiser.input(SAMPLE)?, denoiser.output(PREDICTION)?] {
            ensure!(port.shape == self.sample_shape, "the denoiser's `{}` does not have the sample_shape", port.name);
        }
        if self.latent.is_some() {
            let decoder = self.signature(DECODER, self.sample_shape)?;
            ensure!(decoder.output(IMAGE)?.shape == self.image_shape(self.sample_shape), "latent is not the decoder's");
        }
        Ok(())
    }
}
