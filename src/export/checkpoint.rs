//! Finding the files of a diffusers or optimum checkpoint, in a folder or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::autoencoder::AutoencoderConfig;
use super::clip::ClipConfig;
use super::config::{self, Parts};
use super::import;
use super::scheduler::{self, PipelineClasses, Scheduler};
use super::tokenizer::TokenizerFiles;
use super::unet_config::UNetConfig;
use crate::Progress;

const DIFFUSERS: &str = "diffusion_pytorch_model";
const ADDED_TOKENS: &str = "tokenizer/added_tokens.json";

/// One network's files. The weights are safetensors, or an ONNX graph.
pub struct Files {
    pub config: PathBuf,
    pub weights: PathBuf,
}

pub struct Checkpoint {
    pub unet: Files,
    pub schedule: Option<PathBuf>,
    pub classes: PipelineClasses,
    /// `model_index.json`.
    index: Option<PathBuf>,
    pub autoencoder: Option<Files>,
    /// optimum keeps the encoder in a graph of its own.
    pub encoder: Option<PathBuf>,
    pub text: Option<(Files, TokenizerFiles)>,
}

/// A place that has files by their names within a checkpoint.
struct Place<'a> {
    name: &'a str,
    find: &'a dyn Fn(&str) -> Result<Option<PathBuf>>,
    is_remote: bool,
}

impl Place<'_> {
    fn first_of(&self, files: &[impl AsRef<str>]) -> Result<Option<PathBuf>> {
        files.iter().find_map(|file| (self.find)(file.as_ref()).transpose()).transpose()
    }

    fn require(&self, file: &str) -> Result<PathBuf> {
        (self.find)(file)?.with_context(|| format!("{} has no {file}; fetch the whole model again", self.name))
    }

    /// An ONNX graph, with the file that holds its weights beside it.
    fn graph(&self, folder: &str) -> Result<Option<PathBuf>> {
        let graph = (self.find)(&format!("{folder}model.onnx"))?;
        if graph.is_some() {
            self.first_of(&["model.onnx_data", "weights.pb", "model.onnx.data"].map(|file| format!("{folder}{file}")))?;
        }
        Ok(graph)
    }

    /// A `large` model is downloaded in fp16 where it exists so.
    fn weights(&self, folder: &str, stem: &str, large: bool) -> Result<PathBuf> {
        let mut candidates = ["", ".fp16", ".bf16"].map(|variant| format!("{folder}{stem}{variant}.safetensors"));
        candidates.swap(0, usize::from(large && self.is_remote));
        let (name, found) =
            (self.name, self.first_of(&candidates)?.map_or_else(|| self.graph(folder), |found| Ok(Some(found)))?);
        found.with_context(|| format!("{name} has no {folder}{stem}.safetensors; a pickled .bin is never loaded, so convert one with `python tools/export.py {name} -o FOLDER`"))
    }

    fn tokenizer(&self) -> Result<TokenizerFiles> {
        let vocabulary = match (self.find)("tokenizer/tokenizer.json")? {
            Some(whole) => vec![whole],
            None => vec![self.require("tokenizer/vocab.json")?, self.require("tokenizer/merges.txt")?],
        };
        Ok(TokenizerFiles {
            vocabulary,
            config: (self.find)("tokenizer/tokenizer_config.json")?,
            special_tokens: (self.find)("tokenizer/special_tokens_map.json")?,
            added_tokens: (self.find)(ADDED_TOKENS)?,
        })
    }

    fn autoencoder(&self) -> Result<Files> {
        let config = self.require("config.json")?;
        AutoencoderConfig::read(&config)?;
        Ok(Files { config, weights: self.weights("", DIFFUSERS, true)? })
    }

    /// Checks every small file before it asks for any weights, so a refusal costs no large download.
    fn checkpoint(&self) -> Result<Checkpoint> {
        let name = self.name;
        let index = (self.find)("model_index.json")?;
        let parts = index.as_deref().map_or(Ok(Parts::default()), config::read_pipeline)?;
        let (folder, unet) = match (self.find)("unet/config.json")? {
            Some(config) => ("unet/", Some(config)),
            None => ("", (self.find)("config.json")?),
        };
        let Some(unet) = unet else {
            bail!(
                "{name} has no fewstep.json, config.json or unet/config.json, so it is not a bundle or a diffusers model; check the name"
            )
        };
        let takes_text = UNetConfig::read(&unet)?.cross_attention.is_some();
        ensure!(
            takes_text == parts.has_text,
            "{name} must have both a UNet2DConditionModel and a text_encoder, or neither; pass the folder of the whole pipeline"
        );
        let schedule = self.first_of(&["scheduler/scheduler_config.json", "scheduler_config.json"])?;
        schedule.as_deref().map(|path| scheduler::read(path, &parts.classes)).transpose()?;
        let autoencoder = parts.autoencoder.map(|part| -> Result<_> {
            let config = self.first_of(&[part, "vae_decoder"].map(|part| format!("{part}/config.json")))?;
            let config = config.map_or_else(|| self.require(&format!("{part}/config.json")), Ok)?;
            AutoencoderConfig::read(&config).map(|_| config)
        });
        let text = takes_text.then(|| -> Result<_> {
            let config = self.require("text_encoder/config.json")?;
            ClipConfig::read(&config)?;
            Ok((config, self.tokenizer()?))
        });
        let (autoencoder, text) = (autoencoder.transpose()?, text.transpose()?);

        let unet = Files { config: unet, weights: self.weights(folder, DIFFUSERS, autoencoder.is_some())? };
        let autoencoder = autoencoder.map(|config| {
            let folder = config.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy() + "/";
            self.weights(&folder, DIFFUSERS, true).map(|weights| Files { config, weights })
        });
        let autoencoder = autoencoder.transpose()?;
        let text = text.map(|(config, tokenizer)| {
            self.weights("text_encoder/", "model", true).map(|weights| (Files { config, weights }, tokenizer))
        });
        let encoder = if autoencoder.as_ref().is_some_and(Files::is_onnx) { self.graph("vae_encoder/")? } else { None };
        Ok(Checkpoint { unet, schedule, classes: parts.classes, index, autoencoder, encoder, text: text.transpose()? })
    }
}

/// A path that exists wins over a hub id.
fn as_hub_id(name: &Path) -> Option<&str> {
    name.to_str().filter(|id| !name.exists() && super::source::is_hub_id(id))
}

fn in_folder<T>(folder: &Path, locate: impl Fn(&Place) -> Result<T>) -> Result<T> {
    let find = |file: &str| Ok(Some(folder.join(file)).filter(|path| path.is_file()));
    locate(&Place { name: &folder.display().to_string(), find: &find, is_remote: false })
}

/// How much of what `locate` looks for the hub's cache has.
enum Cached {
    Whole,
    /// The hub may have an optional file that the cache knows nothing of.
    Usable,
    Partial,
}

/// Uses the hub's cache alone if that is whole. `judge` is given whether the cache knows of a file.
#[cfg(feature = "download")]
fn on_hub<T>(
    id: &str,
    progress: &Progress,
    locate: impl Fn(&Place) -> Result<T>,
    judge: impl Fn(&T, &dyn Fn(&str) -> bool) -> Cached,
) -> Result<T> {
    use crate::bundle::hub::{Repository, Unreachable};
    let repository = Repository::new(id, progress)?;
    let download = || locate(&Place { name: id, find: &|file| repository.download(file), is_remote: true });
    let cached = locate(&Place { name: id, find: &|file| Ok(repository.cached(file)), is_remote: true });
    let Some(cached) = cached.ok().filter(|_| repository.is_sound()) else { return download() };
    match judge(&cached, &|file| repository.knows(file)) {
        Cached::Whole => Ok(cached),
        Cached::Usable => {
            repository.stay_at_cached_commit();
            // Whichever weights the cache has will serve.
            let find = |file: &str| match repository.cached(file) {
                None if file.ends_with(".json") => repository.download(file),
                found => Ok(found),
            };
            let completed = locate(&Place { name: id, find: &find, is_remote: true });
            completed.or_else(|error| if error.is::<Unreachable>() { Ok(cached) } else { Err(error) })
        }
        Cached::Partial => download(),
    }
}

#[cfg(not(feature = "download"))]
fn on_hub<T>(
    id: &str,
    _: &Progress,
    _: impl Fn(&Place) -> Result<T>,
    _: impl Fn(&T, &dyn Fn(&str) -> bool) -> Cached,
) -> Result<T> {
    bail!(
        "{id} is not a file or folder here, and this fewstep was built without the `download` feature; export the model elsewhere and pass its folder to --model"
    )
}

impl Files {
    pub fn is_onnx(&self) -> bool {
        self.weights.extension().is_some_and(|extension| extension == "onnx")
    }

    /// An autoencoder that stands alone, in a folder or on the hub.
    pub fn of_autoencoder(name: &Path, progress: &Progress) -> Result<Self> {
        match as_hub_id(name) {
            Some(id) => on_hub(id, progress, |place| place.autoencoder(), |_, _| Cached::Whole),
            None => in_folder(name, |place| place.autoencoder()),
        }
    }

    /// Whether [`Self::of_autoencoder`] would download nothing.
    pub fn is_at_hand(name: &Path) -> bool {
        #[cfg(feature = "download")]
        if let Some(id) = as_hub_id(name)
            && let Ok(repository) = crate::bundle::hub::Repository::new(id, &Progress::default())
        {
            return Place { name: id, find: &|file| Ok(repository.cached(file)), is_remote: true }
                .autoencoder()
                .is_ok();
        }
        name.exists()
    }
}

impl Checkpoint {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let mut checkpoint = in_folder(folder, |place| place.checkpoint())?;
        // Someone who names a pipeline's `unet` folder still means that pipeline's schedule.
        let index = folder.join("../model_index.json");
        if checkpoint.schedule.is_none() && checkpoint.index.is_none() && index.is_file() {
            let parts = config::read_pipeline(&index)?;
            ensure!(
                parts.autoencoder.is_none(),
                "{} needs its pipeline's autoencoder; pass the folder above it",
                folder.display()
            );
            checkpoint.classes = parts.classes;
            checkpoint.index = Some(index);
            checkpoint.schedule = Some(folder.join("../scheduler/scheduler_config.json")).filter(|path| path.is_file());
        }
        Ok(checkpoint)
    }

    pub fn on_hub(id: &str, progress: &Progress) -> Result<Self> {
        // A cut download leaves a part of the model, in which what is optional may only seem to be absent.
        let judge = |found: &Self, knows: &dyn Fn(&str) -> bool| {
            let tokenizer = found.text.as_ref().map(|(_, tokenizer)| tokenizer);
            let lacks_settings =
                tokenizer.is_some_and(|files| files.config.is_none() && files.special_tokens.is_none());
            if found.schedule.is_none() || found.unet.is_onnx() || lacks_settings {
                Cached::Partial
            } else if tokenizer.is_some() && !knows(ADDED_TOKENS) {
                Cached::Usable
            } else {
                Cached::Whole
            }
        };
        on_hub(id, progress, |place| place.checkpoint(), judge)
    }

    pub fn scheduler(&self) -> Result<Option<Scheduler>> {
        self.schedule.as_deref().map(|path| scheduler::read(path, &self.classes)).transpose()
    }

    /// Every file that the export reads.
    pub fn files(self) -> Vec<PathBuf> {
        let (text, tokenizer) = self.text.unzip();
        let networks =
            [self.unet].into_iter().chain(self.autoencoder).chain(text).flat_map(|files| [files.config, files.weights]);
        let with_data = networks
            .chain(self.encoder)
            .flat_map(|file| import::data_files(&file).chain([file.clone()]).collect::<Vec<_>>());
        with_data
            .chain(self.schedule)
            .chain(self.index)
            .chain(tokenizer.into_iter().flat_map(TokenizerFiles::paths))
            .collect()
    }
}
