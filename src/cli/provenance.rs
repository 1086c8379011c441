//! The command that made a picture, as the picture holds it.
//!
//! A picture that is shared must not give away paths. It names each file that went into it, with a
//! key that follows from the file's contents, under which this machine's cache notes where that was.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::parameters::Parameters;
use fewstep::picture::{self, Metadata};
use fewstep::{Adapter, Manifest, cache, files};

const LORA: &str = "lora";
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The options whose files make up the model. Their keys follow from its manifest.
const MODEL_OPTIONS: [&str; 3] = ["model", "vae", "control-net"];

/// What all the pictures of one run have in common.
pub struct Provenance {
    pub command: Command,
    pub parameters: Parameters,
}

impl Provenance {
    /// For a picture of `count` images from `seed` on.
    pub fn metadata(&self, seed: u64, count: usize) -> Result<Metadata> {
        let mut command = self.command.clone();
        command.add("seed", Some(seed));
        Ok(Metadata { parameters: self.parameters.text(seed, count), command: serde_json::to_string(&command)? })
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

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Argument {
    pub option: String,
    pub value: String,
    /// An adapter's, where it is not 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strength: Option<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Whether the option takes no value.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_flag: bool,
}

impl Argument {
    /// As one word of a command.
    pub fn word(&self) -> String {
        let strength = self.strength.map_or(String::new(), |strength| format!(":{strength}"));
        let Self { option, value, .. } = self;
        if self.is_flag { format!("--{option}") } else { format!("--{option}={value}{strength}") }
    }
}

/// The key of the file or folder at `path`. `manifest` stands for the contents of one of the [`MODEL_OPTIONS`].
pub fn key(option: &str, path: &Path, manifest: Option<&Manifest>) -> Result<String> {
    let whole = path.canonicalize()?;
    let name = whole.file_name().unwrap_or_default().to_string_lossy();
    match manifest {
        None if option == LORA => Ok(cache::key(&[name.as_bytes(), Adapter::new(path).key()?.as_bytes()])),
        Some(manifest) => Ok(cache::key(&[option.as_bytes(), name.as_bytes(), &manifest.fingerprint()?])),
        None => cache::file_key(&[option.as_bytes(), name.as_bytes()], &whole),
    }
}

impl Command {
    pub fn add(&mut self, option: &str, value: Option<impl ToString>) {
        let argument = |value| Argument { option: option.into(), value, ..Argument::default() };
        self.options.extend(value.map(|value| argument(value.to_string())));
    }

    pub fn add_flag(&mut self, option: &str, is_given: bool) {
        self.options.extend(is_given.then(|| Argument { option: option.into(), is_flag: true, ..Argument::default() }));
    }

    pub fn add_adapter(&mut self, adapter: &Adapter) -> Result<()> {
        self.add_path(LORA, Some(&adapter.path), None)?;
        if let Some(added) = self.options.last_mut() {
            added.strength = Some(adapter.strength).filter(|&strength| strength != 1.0);
        }
        Ok(())
    }

    /// Whether a release before 0.6.0 wrote it.
    fn is_before_0_6(&self) -> bool {
        self.version.as_deref().is_none_or(|version| ["0.4.", "0.5."].iter().any(|start| version.starts_with(start)))
    }

    /// The options whose keys follow from the model's manifest. Adapters were once merged into the model.
    pub fn model_options(&self) -> Vec<&'static str> {
        MODEL_OPTIONS.into_iter().chain(self.is_before_0_6().then_some(LORA)).collect()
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
        self.options.push(Argument { option: option.into(), value, key: Some(key), strength: None, is_flag: false });
        Ok(())
    }

    /// The command in a picture, as this release spells it.
    pub fn read(picture: &Path) -> Result<Self> {
        let mut command: Self = serde_json::from_str(&picture::read_command(picture)?)?;
        if command.version.is_none() {
            command.migrate_from_0_3();
        }
        if command.is_before_0_6() {
            command.keep_prompts_plain();
        }
        Ok(command)
    }

    /// Prompts had no syntax.
    fn keep_prompts_plain(&mut self) {
        let has_syntax = |Argument { option, value, .. }: &Argument| {
            option.ends_with("prompt") && (value.contains(['(', '[', '\\', '<']) || value.contains("BREAK"))
        };
        self.add_flag("plain-prompt", self.options.iter().any(has_syntax));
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
