//! The command that made a picture, as the picture holds it.
//!
//! A picture that is shared must not give away paths. It names each file that went into it, with a
//! key that follows from the file's contents, under which this machine's cache notes where that was.

use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::parameters::Parameters;
use fewstep::{Manifest, cache, files};

const KEYWORD: &str = "fewstep";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The options whose files make up the model. Their keys follow from its manifest.
pub const MODEL_OPTIONS: [&str; 3] = ["model", "vae", "lora"];

/// What all the pictures of one run have in common.
pub struct Provenance {
    pub command: Command,
    pub parameters: Parameters,
}

impl Provenance {
    /// The text chunks of a picture of `count` images from `seed` on.
    pub fn texts(&self, seed: u64, count: usize) -> Result<[(&str, String); 2]> {
        let mut command = self.command.clone();
        command.add("seed", Some(seed));
        Ok([("parameters", self.parameters.text(seed, count)), (KEYWORD, serde_json::to_string(&command)?)])
    }
}

/// The options of a `generate`, without its output. 0.3.0 wrote nothing else.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    pub options: Vec<Argument>,
    /// The release that wrote it.
    #[serde(default)]
    pub version: Option<String>,
    /// What changes when any of the model's files does, or when that release's exporter does.
    #[serde(default)]
    pub bundle_key: Option<String>,
    /// What changes when its fitted solver is tuned again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub solver_key: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Argument {
    pub option: String,
    pub value: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
}

/// The key of the file or folder at `path`. `manifest` stands for the contents of one of the [`MODEL_OPTIONS`].
pub fn key(option: &str, path: &Path, manifest: Option<&Manifest>) -> Result<String> {
    let whole = path.canonicalize()?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    match manifest {
        Some(manifest) => Ok(cache::key(&[option.as_bytes(), name.as_bytes(), &manifest.fingerprint()?])),
        None => cache::file_key(&[option.as_bytes(), name.as_bytes()], &whole),
    }
}

impl Command {
    pub fn add(&mut self, option: &str, value: Option<impl ToString>) {
        self.options.extend(value.map(|value| Argument { option: option.into(), value: value.to_string(), key: None }));
    }

    /// A name that is no path here is a hub id.
    pub fn add_path(&mut self, option: &str, path: Option<&Path>, manifest: Option<&Manifest>) -> Result<()> {
        let Some(path) = path.filter(|path| path.exists()) else {
            self.add(option, path.map(Path::display));
            return Ok(());
        };
        // A link to a file is not followed, since its neighbours may count, as an adapter's settings do.
        let whole = match path.file_name().filter(|_| path.is_file()) {
            Some(name) => files::parent(path).canonicalize()?.join(name),
            None => path.canonicalize()?,
        };
        let key = key(option, path, manifest)?;
        cache::remember_path(&key, &whole);
        let value = whole.file_name().unwrap_or_default().to_string_lossy().into();
        self.options.push(Argument { option: option.into(), value, key: Some(key) });
        Ok(())
    }

    /// The command in a PNG, as this release spells it.
    pub fn read(picture: &Path) -> Result<Self> {
        let reader = png::Decoder::new(BufReader::new(std::fs::File::open(picture)?)).read_info()?;
        let info = reader.info();
        let latin = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == KEYWORD);
        let unicode = || Some(info.utf8_text.iter().find(|chunk| chunk.keyword == KEYWORD)?.get_text());
        let text = latin.map(|chunk| Ok(chunk.text.clone())).or_else(unicode);
        let text = text.context("it has none, so another program or an earlier fewstep saved it")??;
        let mut command: Self = serde_json::from_str(&text)?;
        if command.version.is_none() {
            command.migrate_from_0_3();
        }
        Ok(command)
    }

    /// Its `euler` took steps in time, as `sde` does without noise.
    fn migrate_from_0_3(&mut self) {
        let is_euler = |argument: &&mut Argument| argument.option == "sampler" && argument.value == "euler";
        if let Some(sampler) = self.options.iter_mut().find(is_euler) {
            sampler.value = "sde".into();
            self.add("eta", Some(0));
        }
    }
}
