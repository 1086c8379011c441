//! `fewstep.json`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::onnx::Signature;
use super::{Assumption, checksum};
use super::{CONTEXT, IMAGE, LATENT, PREDICTION, Role, SAMPLE, TIMESTEP, TOKENS, Written, files, head_output};
use crate::Progress;
use crate::process::{Schedule, ScheduleConfig};
use crate::sampler::{Sampler, Variance};

const FORMAT_VERSION: u64 = 2;
const LONGEST_SIDE: usize = 4096;
const MOST_CHANNELS: usize = 1024;
const WIDEST_TEXT: usize = 1 << 14;

/// What a bundle says about its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the bundle format.
    pub format_version: u64,
    /// The hub id, or the name of the file or folder, that the model came from.
    pub name: String,
    /// The channels, height and width of the images that it was trained on.
    pub sample_shape: [usize; 3],
    /// What a height or width must be a multiple of. Absent if the graph takes one size only.
    pub size_multiple: Option<usize>,
    /// The number of weights.
    pub parameters: usize,
    /// BLAKE3 of the weights' names and values.
    pub weights_hash: String,
    /// The forward process that it was trained on.
    pub schedule: ScheduleConfig,
    /// The variances that its denoiser has a head for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variance_heads: Vec<Variance>,
    /// Its autoencoder, if it denoises latents. `sample_shape` and `size_multiple` are then theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latent: Option<Latent>,
    /// Its text encoder, if it takes a prompt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<Text>,
    /// How a model that takes a prompt, or a distilled one, is meant to be sampled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub defaults: Option<Defaults>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) assumed: Vec<Assumption>,
}

/// The whole of `fewstep.json` but its checksum.
#[derive(Serialize)]
pub(super) struct StoredManifest {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// The BLAKE3 of each graph, and of the tokenizer and the config. Earlier releases wrote none.
    pub files: BTreeMap<String, String>,
}

impl StoredManifest {
    pub fn read(path: &Path) -> Result<Self> {
        let fields = files::read_versioned(path, FORMAT_VERSION)?;
        let checked = || -> Result<Self> {
            checksum::verify(&fields)?;
            let hashes = fields.get("files").and_then(|hashes| hashes.as_object()).cloned().unwrap_or_default();
            let manifest: Manifest = files::parse(fields)?;
            manifest.check()?;
            Ok(Self { manifest, files: files::parse(hashes)? })
        };
        checked().with_context(|| {
            format!("{} is not a valid manifest; correct it, or copy or export the model again", path.display())
        })
    }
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
    /// The hash of the decoder's weights.
    pub decoder_hash: String,
    /// The hash of the encoder's weights, if there is an encoder.
    pub encoder_hash: Option<String>,
}

/// What a bundle says about its text encoder.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Text {
    /// The length that a prompt is padded to, with its two end marks.
    pub tokens: usize,
    /// The channels of each token's encoding.
    pub width: usize,
    /// The token that pads.
    pub pad_id: u32,
    /// The hash of its weights.
    pub hash: String,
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
}

impl Default for Defaults {
    /// Higher orders are unstable under strong guidance (Lu et al. 2022).
    fn default() -> Self {
        Self { steps: 20, sampler: Sampler::DpmMultistep2, cfg_scale: 7.5 }
    }
}

impl Defaults {
    /// For a model that was distilled for this sampler, with its guidance built in.
    pub(crate) fn distilled(sampler: Sampler) -> Self {
        Self { steps: 4, sampler, cfg_scale: 1.0 }
    }
}

impl Manifest {
    pub(crate) fn new(
        name: &str,
        sample_shape: [usize; 3],
        size_multiple: Option<usize>,
        denoiser: Written,
        schedule: ScheduleConfig,
    ) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            name: name.into(),
            sample_shape,
            size_multiple,
            parameters: denoiser.parameters,
            weights_hash: denoiser.hash,
            schedule,
            variance_heads: Vec::new(),
            latent: None,
            text: None,
            defaults: None,
            assumed: Vec::new(),
        }
    }

    /// The oldest format that can say all this, so that as many releases as possible open the bundle.
    pub(super) fn oldest_format(&self) -> u64 {
        if self.schedule.blur.is_none() && self.variance_heads.is_empty() && self.hashes().count() == 1 {
            1
        } else {
            FORMAT_VERSION
        }
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = (Role, &str)> {
        let (latent, text) = (self.latent.as_ref(), self.text.as_ref());
        let hashes = [
            (Role::Denoiser, Some(&self.weights_hash)),
            (Role::Decoder, latent.map(|latent| &latent.decoder_hash)),
            (Role::Encoder, latent.and_then(|latent| latent.encoder_hash.as_ref())),
            (Role::Text, text.map(|text| &text.hash)),
        ];
        hashes.into_iter().filter_map(|(role, hash)| Some((role, hash?.as_str())))
    }

    pub(crate) fn note_assumptions(&self, progress: &Progress) {
        self.assumed.iter().for_each(|assumption| progress.note(&assumption.note()));
    }

    /// The bundle's files that have a hash of their own in the manifest.
    pub(super) fn hashed_files(&self) -> impl Iterator<Item = String> {
        self.hashes().map(|(role, _)| role.graph_file()).chain([super::CONFIG, super::TOKENIZER].map(String::from))
    }

    /// Notes that its denoiser or its text encoder has been written anew.
    pub(crate) fn record(&mut self, role: Role, written: Written) {
        match self.text.as_mut().filter(|_| role == Role::Text) {
            Some(text) => text.hash = written.hash,
            None => (self.weights_hash, self.parameters) = (written.hash, written.parameters),
        }
    }

    /// Pixels along the side of one pixel of a sample.
    pub(crate) fn factor(&self) -> usize {
        self.latent.as_ref().map_or(1, |latent| latent.factor)
    }

    /// The shape of the image that a sample of this shape becomes.
    pub(crate) fn image_shape(&self, [channels, height, width]: [usize; 3]) -> [usize; 3] {
        let [height, width] = [height, width].map(|side| side.saturating_mul(self.factor()));
        [self.latent.as_ref().map_or(channels, |latent| latent.image_channels), height, width]
    }

    /// A network's inputs and output, for samples of `shape`.
    pub(crate) fn signature_of(&self, role: Role, shape: [usize; 3]) -> Signature {
        let value = |name: &str, shape: &[usize]| vec![(name.to_owned(), shape.to_vec())];
        let moments = 1 + usize::from(self.latent.as_ref().is_some_and(|latent| latent.has_variance));
        let (image, context) =
            (self.image_shape(shape), self.text.as_ref().map_or([0; 2], |text| [text.tokens, text.width]));
        match role {
            Role::Denoiser => self.signature(shape, None),
            Role::Encoder => Signature {
                inputs: value(IMAGE, &image),
                outputs: value(LATENT, &[moments * shape[0], shape[1], shape[2]]),
            },
            Role::Decoder => Signature { inputs: value(LATENT, &shape), outputs: value(IMAGE, &image) },
            Role::Text => Signature { inputs: value(TOKENS, &context[..1]), outputs: value(CONTEXT, &context) },
        }
    }

    /// The denoiser's inputs and outputs for samples of `shape`.
    pub(crate) fn signature(&self, shape: [usize; 3], head: Option<Variance>) -> Signature {
        let outputs = [PREDICTION.to_owned()].into_iter().chain(head.map(head_output));
        let context = self.text.as_ref().map(|text| (CONTEXT.into(), vec![text.tokens, text.width]));
        Signature {
            inputs: [(SAMPLE.into(), shape.into()), (TIMESTEP.into(), Vec::new())].into_iter().chain(context).collect(),
            outputs: outputs.map(|name| (name, shape.into())).collect(),
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.format_version > 0, "format_version is 0");
        let channels = self.sample_shape[0];
        ensure!(
            (1..=MOST_CHANNELS).contains(&channels),
            "the images have {channels} channels, but must have 1 to {MOST_CHANNELS}"
        );
        ensure!(blake3::Hash::from_hex(&self.weights_hash).is_ok(), "weights_hash is not 64 hexadecimal digits");
        if let Some(Latent { image_channels, factor, scale, .. }) = &self.latent {
            ensure!(
                (1..=MOST_CHANNELS).contains(image_channels)
                    && (1..=LONGEST_SIDE).contains(factor)
                    && scale.is_normal(),
                "latent is out of range"
            );
        }
        ensure!(self.text.as_ref().is_none_or(|text| (2..=LONGEST_SIDE).contains(&text.tokens) && (1..=WIDEST_TEXT).contains(&text.width)), "text is out of range");
        ensure!(
            self.defaults.as_ref().is_none_or(|defaults| defaults.sampler != Sampler::Fitted),
            "the default sampler is not a stock one"
        );
        for side in &self.image_shape(self.sample_shape)[1..] {
            self.check_side("the sample size", *side).map_err(anyhow::Error::msg)?;
        }
        Schedule::new(self.schedule.clone()).map(drop)
    }

    /// Whether the network can work at this height or width, which the message calls `subject`.
    pub(crate) fn check_side(&self, subject: &str, side: usize) -> Result<(), String> {
        let multiple = self.size_multiple.unwrap_or(1).saturating_mul(self.factor());
        if !(1..=LONGEST_SIDE).contains(&side) {
            Err(format!("{subject} is {side}, but must be from 1 to {LONGEST_SIDE}"))
        } else if !side.is_multiple_of(multiple) {
            Err(format!("{subject} is {side}, but this model needs a multiple of {multiple}"))
        } else {
            Ok(())
        }
    }
}
