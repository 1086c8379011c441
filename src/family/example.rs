//! The smallest family, to copy from. Its denoiser is one convolution plus an offset, which the prompt gives as a number.

use anyhow::Result;
use serde::Deserialize;

use super::definition::{Condition, Encoders, Family, Prepared};
use crate::bundle::names::{DENOISER, SAMPLE};
use crate::bundle::{BundleWriter, Dim, Input, Manifest, Port, Ports, Scope};
use crate::checkpoint::{Checkpoint, TensorFile};
use crate::error::invalid;
use crate::export::{Activation, Conv2d, Graph, NamedTensors, WeightSource};
use crate::files;
use crate::progress::Progress;

const CONFIG: &str = "example.json";
const WEIGHTS: &str = "example.safetensors";
/// The port of its conditioning.
const OFFSET: &str = "offset";

pub struct Example;

#[derive(Deserialize)]
struct Config {
    channels: usize,
    side: usize,
}

impl Family for Example {
    fn name(&self) -> &'static str {
        "example"
    }

    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool> {
        Ok(checkpoint.find_rare(CONFIG)?.is_some())
    }

    fn locate(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.require(CONFIG)?;
        checkpoint.require(WEIGHTS).map(drop)
    }

    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        let Config { channels, side } = files::parse(files::read_json(&checkpoint.require(CONFIG)?)?)?;
        let file = TensorFile::open(&checkpoint.require(WEIGHTS)?)?;
        let tensors = file.tensors(|key| Some(key.into()))?;
        let weights = WeightSource::checkpoint(NamedTensors::new(file.path(), tensors, CONFIG));
        let mut graph = Graph::new(weights, writer.component(DENOISER)?, progress);

        // An input is a value that has its port's name. This layer reads `conv.weight` and `conv.bias`.
        let mut root = graph.root();
        let filtered = root.at("conv").conv(&Activation::new(SAMPLE, channels), Conv2d::same(channels, 1))?;
        let noise = root.add(&filtered, &Activation::new(OFFSET, channels));

        let mut ports = Ports::denoiser(channels);
        ports.inputs.push(Port::floats(OFFSET, vec![Dim::Fixed(1); 3]).of(Scope::Request));
        let denoiser = graph.finish(ports, &[&noise.value])?;
        // With `None`, it would work at its own size alone.
        let size_multiple = Some(1);
        Ok(Manifest::new([channels, side, side], size_multiple, denoiser))
    }

    fn takes_prompt(&self) -> bool {
        true
    }

    /// It has no encoder, so what is prepared goes straight to the denoiser.
    fn prepare(&self, condition: &Condition, _encoders: &mut dyn Encoders) -> Result<Prepared> {
        let Ok(offset) = condition.prompt.unwrap_or("0").parse() else {
            return Err(invalid!(condition.subject.clone(), " is not a number"));
        };
        Ok(Prepared { inputs: vec![Input::floats(OFFSET, vec![offset])], ..Default::default() })
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array4;

    use super::{CONFIG, WEIGHTS};
    use crate::checkpoint::safetensors::{self, Entry};
    use crate::tensor::DType;
    use crate::{DeviceOptions, LoadOptions, Model, Precision, Request};

    fn image(bias: f32, prompt: &str) -> Array4<f32> {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(CONFIG), r#"{"channels": 1, "side": 8}"#).unwrap();
        let entry = |key: &str, shape: &[usize], bytes| Entry {
            key: key.into(),
            dtype: DType::F32,
            shape: shape.into(),
            bytes,
        };
        let weight = entry("conv.weight", &[1, 1, 1, 1], bytemuck::bytes_of(&1f32));
        let bias = entry("conv.bias", &[1], bytemuck::bytes_of(&bias));
        safetensors::write(&folder.path().join(WEIGHTS), vec![weight, bias], &[]).unwrap();
        let request =
            Request { prompt: Some(prompt.into()), steps: Some(4), cfg_scale: Some(1.0), ..Default::default() };
        let device = DeviceOptions { precision: Precision::F32, ..Default::default() };
        Model::load(folder.path(), LoadOptions { device, ..Default::default() }).unwrap().generate(&request).unwrap()
    }

    #[test]
    fn its_conditioning_does_what_a_bias_does() {
        let conditioned = image(0.0, "0.001");
        let distance = |other: Array4<f32>| (other - &conditioned).abs().fold(0.0, |most, &gap| gap.max(most));
        let effect = distance(image(0.0, "0"));
        let error = distance(image(0.001, "0"));
        assert!(error < 0.05 * effect, "{error} against {effect}");
    }
}
