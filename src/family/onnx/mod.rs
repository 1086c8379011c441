//! A denoiser that someone else has exported as one ONNX file. It says nothing of its schedule.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::definition::Family;
use crate::bundle::names::{DENOISER, SAMPLE};
use crate::bundle::onnx::{self, Declared};
use crate::bundle::{Assumption, BundleWriter, Dim, Manifest, Ports};
use crate::checkpoint::Checkpoint;
use crate::export::import::{self, ForeignGraph};
use crate::progress::Progress;

pub struct OnnxFile;

fn graph_path(checkpoint: &Checkpoint) -> Result<&Path> {
    checkpoint.single_file().context("it is not one file")
}

impl Family for OnnxFile {
    fn name(&self) -> &'static str {
        "onnx"
    }

    fn recognises(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let extension = checkpoint.single_file().filter(|path| path.is_file()).and_then(Path::extension);
        Ok(extension.is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")))
    }

    fn locate(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.depend_on(import::data_files(graph_path(checkpoint)?));
        Ok(())
    }

    fn build(&self, checkpoint: &Checkpoint, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
        let graph = ForeignGraph::read(graph_path(checkpoint)?)?;
        let shape = sample_shape(&graph).with_context(|| format!("cannot use {}", checkpoint.name()))?;
        let ports = Ports::denoiser_of_shape(shape.map(Dim::Fixed).into());
        let mut assumed = vec![Assumption::Betas, Assumption::Prediction];
        assumed.extend(graph.rounding(&ports));
        let denoiser = graph.write(ports, writer.component(DENOISER)?, progress)?;
        Ok(Manifest { assumed, ..Manifest::new(shape, None, denoiser) })
    }
}

fn sample_shape(graph: &ForeignGraph) -> Result<[usize; 3]> {
    // Matching does not look at the channels.
    let ports = Ports::denoiser(1);
    let own_inputs = graph.match_inputs(&ports).unwrap_or_default();
    let Some((_, sample)) = ports.inputs.iter().zip(&own_inputs).find(|(input, _)| input.port.name == SAMPLE) else {
        let names: Vec<_> = graph.inputs().iter().map(|input| &input.name).collect();
        bail!(
            "its inputs are {names:?}, but a denoiser takes an image and a timestep, and returns an image; for Stable Diffusion, pass the whole folder"
        )
    };
    let name = &sample.name;
    let Some(Declared { data_type: onnx::FLOAT, dims: [_, channels, height, width] }) = onnx::declared(sample) else {
        bail!("its input `{name}` is not f32 of shape [batch, channels, height, width]")
    };
    let [Some(channels), Some(height), Some(width)] = [channels, height, width].map(onnx::fixed_size) else {
        bail!("its input `{name}` has a free channel count, height or width; export it with those fixed")
    };
    Ok([channels, height, width])
}
