//! Where one network's weights are: in a folder of diffusers or optimum, or among the tensors of a single file.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::bundle::names::CONFIG;
use crate::checkpoint::{self, Checkpoint, KeyNames, TensorFile};
use crate::export::{NamedTensors, import};

pub enum WeightsPlace {
    Folder(WeightsFolder),
    SingleFile(NamedTensors),
}

/// A folder whose files have not been asked for yet, since that may download them.
pub struct WeightsFolder {
    /// Empty, or ending in a slash.
    pub folder: String,
    pub keys: KeyNames,
    pub size: Size,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Size {
    Small,
    /// It is downloaded in fp16 where it exists so.
    Large,
}

enum Files {
    /// One file, or shards.
    Tensors(Vec<PathBuf>),
    Onnx(PathBuf),
}

pub enum Weights {
    Tensors(NamedTensors),
    /// optimum's graph, with its weights in it or beside it.
    Onnx(PathBuf),
}

impl WeightsPlace {
    pub fn in_folder(folder: impl Into<String>, keys: KeyNames, size: Size) -> Self {
        Self::Folder(WeightsFolder { folder: folder.into(), keys, size })
    }

    /// Asks for the files without opening them, and says whether they are an ONNX graph.
    pub fn locate(&self, checkpoint: &Checkpoint) -> Result<bool> {
        match self {
            Self::Folder(folder) => Ok(matches!(folder.locate(checkpoint)?, Files::Onnx(_))),
            Self::SingleFile(_) => Ok(false),
        }
    }

    pub fn open(&self, checkpoint: &Checkpoint) -> Result<Weights> {
        let folder = match self {
            Self::SingleFile(tensors) => return Ok(Weights::Tensors(tensors.clone())),
            Self::Folder(folder) => folder,
        };
        let paths = match folder.locate(checkpoint)? {
            Files::Onnx(path) => return Ok(Weights::Onnx(path)),
            Files::Tensors(paths) => paths,
        };
        let file = TensorFile::open_shards(&paths)?;
        // These are a buffer of integers, and no weights.
        let rename = |key: &str| (!key.ends_with("position_ids")).then(|| folder.keys.translate(key));
        Ok(Weights::Tensors(NamedTensors::new(file.path(), file.tensors(rename)?, CONFIG)))
    }
}

impl WeightsFolder {
    fn locate(&self, checkpoint: &Checkpoint) -> Result<Files> {
        let folder = &self.folder;
        let (stem, pickle_stem) = match self.keys {
            KeyNames::Diffusers => ("diffusion_pytorch_model", "diffusion_pytorch_model"),
            KeyNames::Transformers => ("model", "pytorch_model"),
        };
        for (stem, extension) in [(stem, "safetensors"), (pickle_stem, "bin")] {
            if let Some(paths) = self.locate_format(checkpoint, stem, extension)? {
                return Ok(Files::Tensors(paths));
            }
        }
        locate_graph(checkpoint, folder)?.map(Files::Onnx).with_context(|| {
            let name = checkpoint.name();
            format!("{name} has no {folder}{stem}.safetensors or {pickle_stem}.bin; fetch the whole model again")
        })
    }

    fn locate_format(&self, checkpoint: &Checkpoint, stem: &str, extension: &str) -> Result<Option<Vec<PathBuf>>> {
        let folder = &self.folder;
        let prefers_fp16 = self.size == Size::Large && checkpoint.is_on_hub();
        let variants = if prefers_fp16 { [".fp16", "", ".bf16"] } else { ["", ".fp16", ".bf16"] };
        for variant in variants {
            if let Some(whole) = checkpoint.find(&format!("{folder}{stem}{variant}.{extension}"))? {
                return Ok(Some(vec![whole]));
            }
            // diffusers has had the variant in both places.
            let indices = [format!("index{variant}"), format!("{variant}.index").trim_start_matches('.').into()];
            let indices = indices.map(|index| format!("{folder}{stem}.{extension}.{index}.json"));
            if let Some(index) = checkpoint.find_first(&indices)? {
                let require = |shard: String| checkpoint.require(&format!("{folder}{shard}"));
                return checkpoint::shard_names(&index)?.into_iter().map(require).collect::<Result<_>>().map(Some);
            }
        }
        Ok(None)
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
