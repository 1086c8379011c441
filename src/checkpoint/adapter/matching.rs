//! Matches an adapter's layers with a model's tensors. It needs the model's graphs, and none of its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::changes::Deltas;
use super::file::AdapterFile;
use super::keys::{LayerKey, flat_name};
use super::kind::{Architecture, CONTEXT_READER};
use super::layer::Layer;
use crate::bundle::names::{DENOISER, SECOND_TEXT_ENCODER};
use crate::bundle::{Bundle, Component, onnx};
use crate::checkpoint::ldm_names;

/// An adapter that is known to fit a model.
pub struct MatchedAdapter {
    pub path: PathBuf,
    pub key: String,
    /// For each component that it changes.
    pub deltas: BTreeMap<&'static str, Arc<Deltas>>,
    /// Whether its scale lies in a file that is missing.
    pub is_scale_assumed: bool,
}

impl MatchedAdapter {
    /// `key` is the file's.
    pub fn new(file: &AdapterFile, key: String, bundle: &Bundle) -> Result<Self> {
        let denoiser = Tensors::of(bundle.denoiser())?;
        let has_two_encoders = bundle.component(SECOND_TEXT_ENCODER).is_ok();
        let architecture = denoiser.architecture().or(has_two_encoders.then_some(Architecture::Sdxl));
        let kind = &file.kind;
        let wrong_pairing = |own: Architecture| match architecture {
            Some(other) => format!("it is {kind}, but this model is {other}; use one for {other}, or a model of {own}"),
            None => format!("it is {kind}, which this model is not"),
        };
        // Some layers of one architecture have the very shapes of another's.
        if let Some(own) = kind.architecture.filter(|&own| architecture.is_some_and(|other| other != own)) {
            bail!(wrong_pairing(own));
        }
        let mut matched = Self { path: file.path.clone(), key, deltas: BTreeMap::new(), is_scale_assumed: false };
        let result = matched.add_layers(file, bundle, denoiser);
        file.release();
        match (result, kind.likely_architecture().filter(|&own| Some(own) != architecture)) {
            (Ok(()), _) => Ok(matched),
            (Err(error), Some(own)) => Err(error.context(wrong_pairing(own))),
            (Err(error), None) => Err(error),
        }
    }

    fn add_layers(&mut self, file: &AdapterFile, bundle: &Bundle, denoiser: Tensors) -> Result<()> {
        let mut by_component: BTreeMap<&str, Vec<(String, Layer)>> = BTreeMap::new();
        for (LayerKey { component, layer: flat }, layer) in file.layers()? {
            by_component.entry(component).or_default().push((flat, layer));
        }
        for (component, layers) in by_component {
            let tensors = match bundle.component(component) {
                _ if component == DENOISER => &denoiser,
                Ok(component) => &Tensors::of(component)?,
                Err(_) => &Tensors::default(),
            };
            let config = file.config(component)?;
            self.is_scale_assumed |= file.needs_config && config.is_none();
            let mut deltas = Deltas::new();
            for (flat, mut layer) in layers {
                let Some(weight) = tensors.find(&flat, "weight") else {
                    if tensors.is_left_out(&flat) {
                        continue;
                    }
                    bail!(
                        "it adapts `{}` of the {component} network, which this model lacks; use the model that it was trained on",
                        layer.name
                    );
                };
                let bias = tensors.find(&flat, "bias");
                let of_bias = bias.zip(layer.take_bias_delta(bias.map(|bias| &bias.shape[..]))?);
                let name = layer.name.clone();
                let of_weight = Some(weight).zip(layer.into_weight_delta(&weight.shape, config.as_ref())?);
                for (tensor, delta) in of_bias.into_iter().chain(of_weight) {
                    if deltas.insert(tensor.name.clone(), delta).is_some() {
                        bail!("it has `{name}` under two names, so it may hold two adapters; save each on its own");
                    }
                }
            }
            self.deltas.insert(component, deltas.into());
        }
        Ok(())
    }
}

struct Tensor {
    name: String,
    shape: Vec<usize>,
}

/// A component's tensors, by their flat names.
#[derive(Default)]
struct Tensors {
    by_flat_name: BTreeMap<String, Tensor>,
    /// diffusers' flat name of each of a U-Net's layers, by the one that it has in a single file. kohya's adapters for
    /// SDXL have those.
    by_original_name: BTreeMap<String, String>,
}

impl Tensors {
    fn of(component: &Component) -> Result<Self> {
        let initializers = component.graph()?.graph.unwrap_or_default().initializer;
        let mut by_flat_name = BTreeMap::new();
        for tensor in initializers.into_iter().filter(onnx::is_external) {
            by_flat_name.insert(flat_name(&tensor.name), Tensor { shape: onnx::shape(&tensor)?, name: tensor.name });
        }
        let layers = ldm_names::unet_layers(by_flat_name.values().map(|tensor| tensor.name.as_str()));
        let by_original_name = layers.iter().map(|(original, layer)| (flat_name(original), flat_name(layer))).collect();
        Ok(Self { by_flat_name, by_original_name })
    }

    /// A layer's `weight` or `bias`.
    fn find(&self, layer: &str, tensor: &str) -> Option<&Tensor> {
        let layer = self.by_original_name.get(layer).map_or(layer, String::as_str);
        self.by_flat_name.get(&format!("{layer}_{tensor}"))
    }

    fn architecture(&self) -> Option<Architecture> {
        let ending = format!("{CONTEXT_READER}_weight");
        let (_, reader) = self.by_flat_name.iter().find(|(name, _)| name.ends_with(&ending))?;
        Architecture::with_context_width(*reader.shape.get(1)?)
    }

    /// Whether the layer comes just after a text encoder's end. A model that reads the last but one of the encoder's
    /// layers goes without the last, and perhaps the final norm, but trainers adapt them all the same.
    fn is_left_out(&self, layer: &str) -> bool {
        let has_layer = |number: &usize| self.find(&format!("encoder_layers_{number}_mlp_fc1"), "weight").is_some();
        let count = (0..).take_while(has_layer).count();
        count > 0 && (layer.starts_with(&format!("encoder_layers_{count}_")) || layer == "final_layer_norm")
    }
}
