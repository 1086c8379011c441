//! One network's weights in a diffusers or optimum folder.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::checkpoint::Checkpoint;
use crate::export::import;

/// The stem of diffusers' own files.
pub const DIFFUSERS_STEM: &str = "diffusion_pytorch_model";

pub enum WeightsFile {
    Safetensors(PathBuf),
    /// optimum's graph, with its weights in it or beside it.
    Onnx(PathBuf),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    /// It is downloaded in fp16 where it exists so.
    Large,
}

impl WeightsFile {
    /// `folder` is empty or ends in a slash.
    pub fn locate(checkpoint: &Checkpoint, folder: &str, stem: &str, size: Size) -> Result<Self> {
        let prefers_fp16 = size == Size::Large && checkpoint.is_on_hub();
        let variants = if prefers_fp16 { [".fp16", "", ".bf16"] } else { ["", ".fp16", ".bf16"] };
        if let Some(path) =
            checkpoint.find_first(&variants.map(|variant| format!("{folder}{stem}{variant}.safetensors")))?
        {
            return Ok(Self::Safetensors(path));
        }
        let name = checkpoint.name();
        locate_graph(checkpoint, folder)?.map(Self::Onnx).with_context(|| {
            format!("{name} has no {folder}{stem}.safetensors; a pickled .bin is never loaded, so convert one with `python tools/export.py {name} -o FOLDER`")
        })
    }
}

/// optimum's graph in a folder, along with the file that holds its weights.
pub fn locate_graph(checkpoint: &Checkpoint, folder: &str) -> Result<Option<PathBuf>> {
    let graph = checkpoint.find(&format!("{folder}model.onnx"))?;
    if let Some(graph) = &graph {
        checkpoint
            .find_usual(&["model.onnx_data", "weights.pb", "model.onnx.data"].map(|file| format!("{folder}{file}")))?;
        checkpoint.depend_on(import::data_files(graph));
    }
    Ok(graph)
}
