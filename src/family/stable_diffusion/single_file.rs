//! A whole model in one file, which has no settings. What its tensors do not show is assumed, and each run says so.

use anyhow::{Context, Result, bail, ensure};

use super::parts::Parts;
use super::probe;
use super::text_encoder::TextEncoderFiles;
use super::version::Version;
use crate::bundle::names::{GUIDANCE, MASK};
use crate::bundle::{Assumption, BundleWriter, Manifest};
use crate::checkpoint::scheduler::Scheduler;
use crate::checkpoint::{Checkpoint, TensorFile};
use crate::family::common::clip::Reading;
use crate::family::common::single_file::{self, Network, UNET_PREFIX};
use crate::family::common::unet_pipeline::UNetPipeline;
use crate::process::{BetaSchedule, Prediction, ScheduleConfig};
use crate::progress::Progress;

// The sides of the latents that the published models were trained on.
const CLASSIC_SIDE: usize = 64;
const VELOCITY_2_SIDE: usize = 96;
const XL_SIDE: usize = 128;

/// `None` if the file has no U-Net of Stable Diffusion.
pub fn version(file: &TensorFile) -> Option<Version> {
    let has = |layer: &str| file.shape(&format!("{UNET_PREFIX}{layer}.weight")).is_some();
    let is_unet = has("input_blocks.0.0") && has("out.2") && !file.keys().any(|key| key.contains("time_mixer."));
    is_unet.then_some(if has("label_emb.0.0") { Version::Xl } else { Version::Classic })
}

pub fn build(
    checkpoint: &Checkpoint,
    file: &TensorFile,
    version: Version,
    writer: &BundleWriter,
    progress: &Progress,
) -> Result<Manifest> {
    let stated_prediction = stated_prediction(file);
    let read = || parts(file, version, stated_prediction);
    let parts = read().with_context(|| format!("cannot use {}", checkpoint.name()))?;
    let context_width = parts.pipeline.conditional().map_or(0, |conditional| conditional.cross_attention_dim);
    let kind = single_file::kind_of_context(context_width, version == Version::Xl);
    let mut manifest = parts.build(checkpoint, writer, progress)?;
    if manifest.latent.is_none() {
        manifest.assumed.push(Assumption::MissingAutoencoder);
    }

    // Stable Diffusion 2 was published with both predictions, and its inpainting model only with the noise.
    if version == Version::Classic && is_version_2(file) && manifest.denoiser_input(MASK).is_none() {
        let prediction = match stated_prediction {
            Some(stated) => stated,
            None => {
                let probed = probe::prediction(&writer.draft(manifest.clone())?, progress)?;
                manifest.assumed.push(Assumption::ProbedPrediction(probed));
                probed
            }
        };
        manifest.schedule.prediction_type = prediction;
        set_side_of_version_2(&mut manifest);
    }
    if manifest.denoiser_input(GUIDANCE).is_none() {
        manifest.assumed.push(Assumption::BaseModel(kind.into()));
    }
    Ok(manifest)
}

pub fn set_side_of_version_2(manifest: &mut Manifest) {
    let side = if manifest.schedule.prediction_type == Prediction::V { VELOCITY_2_SIDE } else { CLASSIC_SIDE };
    manifest.sample_shape[1..].fill(side);
}

/// Version 1 has OpenAI's text encoder. stable-diffusion.cpp gives both the same names, but not the same width.
fn is_version_2(file: &TensorFile) -> bool {
    const WIDTH: usize = 1024;
    let tables = file.keys().filter(|key| key.ends_with("token_embedding.weight") && !key.starts_with("model_ema."));
    tables
        .into_iter()
        .any(|key| key.contains(".model.token_") || file.shape(key).is_some_and(|shape| shape.ends_with(&[WIDTH])))
}

fn stated_prediction(file: &TensorFile) -> Option<Prediction> {
    if file.shape("v_pred").is_some() {
        return Some(Prediction::V);
    }
    match file.metadata("modelspec.prediction_type")? {
        "v" => Some(Prediction::V),
        "epsilon" => Some(Prediction::Epsilon),
        _ => None,
    }
}

fn parts(file: &TensorFile, version: Version, prediction: Option<Prediction>) -> Result<Parts> {
    if let Some(key) = file.keys().find(|key| key.starts_with("edm_")) {
        bail!(
            "its tensor `{key}` marks a model on EDM's noise levels, as CosXL and Playground are; fewstep does not run those"
        );
    }
    ensure!(
        !file.keys().any(|key| key.starts_with("embedder.") || key.starts_with("noise_augmentor.")),
        "it is an unCLIP model, which is conditioned on images; fewstep does not run those"
    );
    let mut encoders = Vec::new();
    for &role in version.roles() {
        let network = single_file::text_encoder(file, role.prefixes)?.with_context(|| match role.reading {
            Reading::HiddenAndProjected => {
                "it has only one of SDXL's two text encoders, as the refiner does; use a base model"
            }
            _ => "it has a U-Net but no text encoder; use a file that has the whole model",
        })?;
        let is_open_clip = match role.reading {
            Reading::Normalised => is_version_2(file),
            Reading::Hidden => false,
            Reading::HiddenAndProjected => true,
        };
        encoders.push(TextEncoderFiles::in_single_file(network, role, is_open_clip)?);
    }
    // Merges are often published without one or with a broken one, and their users bring their own.
    let is_sound = |network: &Network| network.tensors.tensors.iter().all(|(_, tensor)| tensor.summary().is_finite);
    let autoencoder = single_file::autoencoder(file, version.latent_scale())?.filter(is_sound);
    let mut unet = single_file::unet(file)?;
    unet.config.insert("sample_size".into(), if version == Version::Xl { XL_SIDE } else { CLASSIC_SIDE }.into());
    let schedule = ScheduleConfig {
        beta_schedule: BetaSchedule::ScaledLinear,
        beta_start: 0.00085,
        beta_end: 0.012,
        set_alpha_to_one: false,
        prediction_type: prediction.unwrap_or(Prediction::Epsilon),
        rescale_betas_zero_snr: file.shape("ztsnr").is_some(),
        ..Default::default()
    };
    let pipeline = UNetPipeline::from_single_file(unet, autoencoder, Scheduler { schedule, defaults: None })?;
    let parts = Parts { pipeline, encoders, zeros_without_negative: version == Version::Xl };
    parts.check()?;
    Ok(parts)
}
