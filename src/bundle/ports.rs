//! A component's inputs and outputs, as the manifest declares them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::names::{CONTEXT, IMAGE, LATENT, PREDICTION, SAMPLE, TIMESTEP, TOKENS};

// The sizes that a request decides.
pub const SAMPLE_HEIGHT: &str = "height";
pub const SAMPLE_WIDTH: &str = "width";
pub const IMAGE_HEIGHT: &str = "image_height";
pub const IMAGE_WIDTH: &str = "image_width";
pub const TOKEN_COUNT: &str = "tokens";

/// The value of each [`Dim::Free`].
pub type Sizes = BTreeMap<&'static str, usize>;

/// The type of a port's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum ElementType {
    /// 32-bit floats.
    F32,
    /// 64-bit integers.
    I64,
}

/// The size of one axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Dim {
    /// The same for every request.
    Fixed(usize),
    /// The name of a size that the request decides.
    Free(String),
}

/// What an input belongs to, from the longest-lived to the shortest. A back end keeps what it has computed from an
/// input for as long as that stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// The same for all steps and images of a request, as a prompt is.
    Request,
    /// The same for all images at one step, as the timestep is.
    Step,
    /// Each image's own, as the noisy sample is.
    Image,
}

/// An input or an output of a component.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Port {
    /// Its name in the graph.
    pub name: String,
    /// The type of its values.
    #[serde(rename = "type")]
    pub element_type: ElementType,
    /// Its axes after the batch.
    pub shape: Vec<Dim>,
}

/// An input of a component.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct InputPort {
    /// Its name, type and shape.
    #[serde(flatten)]
    pub port: Port,
    /// What it belongs to.
    pub scope: Scope,
}

/// All the inputs and outputs of a component.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ports {
    /// In the graph's order.
    pub inputs: Vec<InputPort>,
    /// In the graph's order.
    pub outputs: Vec<Port>,
}

impl Port {
    pub(crate) fn floats(name: &str, shape: Vec<Dim>) -> Self {
        Self { name: name.into(), element_type: ElementType::F32, shape }
    }

    /// Channels at the size of what is denoised.
    pub(crate) fn like_sample(name: &str, channels: usize) -> Self {
        Self::floats(name, vec![Dim::Fixed(channels), Dim::Free(SAMPLE_HEIGHT.into()), Dim::Free(SAMPLE_WIDTH.into())])
    }

    /// Channels at the size of the finished image.
    pub(crate) fn like_image(name: &str, channels: usize) -> Self {
        Self::floats(name, vec![Dim::Fixed(channels), Dim::Free(IMAGE_HEIGHT.into()), Dim::Free(IMAGE_WIDTH.into())])
    }

    /// Makes it an input.
    pub(crate) fn of(self, scope: Scope) -> InputPort {
        InputPort { port: self, scope }
    }
}

/// The ports of the usual components.
impl Ports {
    /// What every denoiser has. A family adds its conditioning after these.
    pub(crate) fn denoiser(channels: usize) -> Self {
        Self::denoiser_of_shape(Port::like_sample(SAMPLE, channels).shape)
    }

    pub(crate) fn denoiser_of_shape(shape: Vec<Dim>) -> Self {
        let sample = Port::floats(SAMPLE, shape.clone()).of(Scope::Image);
        let timestep = Port::floats(TIMESTEP, Vec::new()).of(Scope::Step);
        Self { inputs: vec![sample, timestep], outputs: vec![Port::floats(PREDICTION, shape)] }
    }

    /// Adds a text encoder's output, of any length, as an input.
    pub(crate) fn with_context(mut self, width: usize) -> Self {
        let context = Port::floats(CONTEXT, vec![Dim::Free(TOKEN_COUNT.into()), Dim::Fixed(width)]);
        self.inputs.push(context.of(Scope::Request));
        self
    }

    pub(crate) fn encoder(image_channels: usize, output_channels: usize) -> Self {
        let image = Port::like_image(IMAGE, image_channels).of(Scope::Image);
        Self { inputs: vec![image], outputs: vec![Port::like_sample(LATENT, output_channels)] }
    }

    pub(crate) fn decoder(latent_channels: usize, image_channels: usize) -> Self {
        let latent = Port::like_sample(LATENT, latent_channels).of(Scope::Image);
        Self { inputs: vec![latent], outputs: vec![Port::like_image(IMAGE, image_channels)] }
    }

    pub(crate) fn text_encoder(tokens: usize, width: usize) -> Self {
        let ids = Port { name: TOKENS.into(), element_type: ElementType::I64, shape: vec![Dim::Fixed(tokens)] };
        let context = Port::floats(CONTEXT, vec![Dim::Fixed(tokens), Dim::Fixed(width)]);
        Self { inputs: vec![ids.of(Scope::Request)], outputs: vec![context] }
    }
}
