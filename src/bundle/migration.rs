//! Manifests of formats 1 and 2, which had four fixed components and did not declare their ports.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::assumption::Assumption;
use super::manifest::{ComponentInfo, Defaults, Latent, Manifest, Text};
use super::names::{self, DECODER, DENOISER, ENCODER, TEXT_ENCODER};
use super::ports::{ElementType, Port, Ports};
use crate::files;
use crate::process::ScheduleConfig;
use crate::sampler::Variance;

/// Format 1 is this without the optional fields. Their order is that of the files, which a fingerprint depends on.
#[derive(Serialize, Deserialize)]
struct Format2 {
    format_version: u64,
    name: String,
    sample_shape: [usize; 3],
    size_multiple: Option<usize>,
    parameters: usize,
    weights_hash: String,
    schedule: ScheduleConfig,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    variance_heads: Vec<Variance>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    latent: Option<Latent2>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    text: Option<Text2>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    defaults: Option<Defaults>,
    #[serde(default, skip_serializing)]
    assumed: Vec<Assumption>,
}

#[derive(Serialize, Deserialize)]
struct Latent2 {
    #[serde(flatten)]
    latent: Latent,
    decoder_hash: String,
    encoder_hash: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Text2 {
    #[serde(flatten)]
    text: Text,
    hash: String,
}

/// Reads the fields of a manifest of format 1 or 2.
pub fn upgrade(fields: Map<String, Value>) -> Result<Manifest> {
    let old: Format2 = files::parse(fields)?;
    let components = old.components();
    let mut schedule = old.schedule;
    // 0.3.0 stored what the scheduler said, though Stable Diffusion's pipelines never clip.
    schedule.clip_sample &= old.text.is_none();
    Ok(Manifest {
        format_version: old.format_version,
        name: old.name,
        family: if old.text.is_some() { "stable-diffusion" } else { "unconditional" }.into(),
        sample_shape: old.sample_shape,
        size_multiple: old.size_multiple,
        parameters: old.parameters,
        preset: Default::default(),
        only_packed: None,
        weights_hash: old.weights_hash,
        components,
        schedule,
        variance_heads: old.variance_heads,
        latent: old.latent.map(|stored| stored.latent),
        text: old.text.map(|stored| stored.text),
        defaults: old.defaults,
        assumed: old.assumed,
    })
}

impl Format2 {
    fn components(&self) -> BTreeMap<String, ComponentInfo> {
        let mut components = BTreeMap::new();
        let mut add = |name: &str, hash: &str, ports: Ports| {
            components.insert(name.to_owned(), ComponentInfo { weights_hash: hash.into(), ports });
        };
        let [channels, ..] = self.sample_shape;
        let mut denoiser = Ports::denoiser(channels);
        for &head in &self.variance_heads {
            denoiser.outputs.push(Port::like_sample(&names::head_output(head), channels));
        }
        if let Some(Text2 { text, hash }) = &self.text {
            denoiser = denoiser.with_context(text.width);
            let mut ports = Ports::text_encoder(text.tokens, text.width);
            // These graphs take their token ids as floats.
            ports.inputs.iter_mut().for_each(|input| input.port.element_type = ElementType::F32);
            add(TEXT_ENCODER, hash, ports);
        }
        add(DENOISER, &self.weights_hash, denoiser);
        if let Some(Latent2 { latent, decoder_hash, encoder_hash }) = &self.latent {
            add(DECODER, decoder_hash, Ports::decoder(channels, latent.image_channels));
            if let Some(hash) = encoder_hash {
                let moments = if latent.has_variance { 2 } else { 1 };
                add(ENCODER, hash, Ports::encoder(latent.image_channels, channels.saturating_mul(moments)));
            }
        }
        components
    }
}

impl Manifest {
    /// Bytes that change when the model's weights or settings do, and not with the release or the format. Pictures
    /// since 0.3.0 hold a hash of them, so they are the manifest as that release wrote it.
    pub fn fingerprint(&self) -> Result<Vec<u8>> {
        let mut hashes: BTreeMap<&str, String> =
            self.components.iter().map(|(name, info)| (name.as_str(), info.weights_hash.clone())).collect();
        let fits_format_1 = hashes.len() == 1 && self.schedule.blur.is_none() && self.variance_heads.is_empty();
        let old = Format2 {
            format_version: if fits_format_1 { 1 } else { 2 },
            name: self.name.clone(),
            sample_shape: self.sample_shape,
            size_multiple: self.size_multiple,
            parameters: self.parameters,
            weights_hash: hashes.remove(DENOISER).unwrap_or_default(),
            schedule: self.schedule.clone(),
            variance_heads: self.variance_heads.clone(),
            latent: self.latent.clone().map(|latent| Latent2 {
                latent,
                decoder_hash: hashes.remove(DECODER).unwrap_or_default(),
                encoder_hash: hashes.remove(ENCODER),
            }),
            text: self.text.clone().map(|text| Text2 {
                text: Text { encoders: Vec::new(), ..text },
                hash: hashes.remove(TEXT_ENCODER).unwrap_or_default(),
            }),
            defaults: self.defaults.clone(),
            assumed: Vec::new(),
        };
        let mut bytes = serde_json::to_vec(&old)?;
        // The components that format 2 had no place for.
        bytes.extend(hashes.into_values().flat_map(String::into_bytes));
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: [&str; 2] = [
        include_str!("../../tests/fixtures/bundle-v1/fewstep.json"),
        include_str!("../../tests/fixtures/bundle-v2/fewstep.json"),
    ];

    #[test]
    fn the_upgrade_loses_nothing_and_keeps_the_fingerprint() {
        for text in STORED {
            let upgraded = upgrade(files::parse_json(text).unwrap()).unwrap();
            upgraded.check().unwrap();
            let stored_again: Manifest = serde_json::from_str(&serde_json::to_string(&upgraded).unwrap()).unwrap();
            let compact: String = text.split_whitespace().collect();
            assert_eq!(String::from_utf8(stored_again.fingerprint().unwrap()).unwrap(), compact);
        }
    }
}
