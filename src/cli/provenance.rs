//! What a picture says about how it was made: settings for people, and a command for `info`.
//!
//! A picture that is shared must not give away paths. It names each file that went into it, with a
//! key that follows from the file's contents, under which this machine's cache notes where that was.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use serde::{Deserialize, Serialize};

use crate::bundle::{cache, files};
use crate::pipeline::{Pipeline, Recipe};
use crate::{Precision, Progress, Request};

const KEYWORD: &str = "fewstep";

/// What all the pictures of one run have in common.
pub struct Provenance {
    command: Command,
    steps: usize,
    settings: String,
}

impl Provenance {
    pub fn new(
        command: Command,
        model: &Pipeline,
        (request, recipe): (&Request, &Recipe),
        precision: Precision,
    ) -> Result<Self> {
        Ok(Self { command, steps: recipe.plan.levels.len(), settings: settings(model, request, recipe, precision)? })
    }

    /// The text chunks of a picture of `count` images from `seed` on.
    pub fn texts(&self, seed: u64, count: usize) -> Result<[(&str, String); 2]> {
        let mut command = self.command.clone();
        command.add("seed", Some(seed));
        let parameters = format!("Steps: {}, Seed: {seed}, Batch size: {count}, {}", self.steps, self.settings);
        Ok([("parameters", parameters), (KEYWORD, serde_json::to_string(&command)?)])
    }
}

/// The options of a `generate`, without its output.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Command {
    options: Vec<Given>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Given {
    option: String,
    value: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

fn note_path(key: &str) -> Result<PathBuf> {
    ensure!(key.chars().all(|letter| letter.is_ascii_hexdigit()));
    Ok(cache::folder()?.join(cache::PATHS).join(key))
}

impl Command {
    pub fn add(&mut self, option: &str, value: Option<impl ToString>) {
        self.options.extend(value.map(|value| Given { option: option.into(), value: value.to_string(), key: None }));
    }

    /// `contents` stands for a folder's. A name that is no path here is a hub id.
    pub fn add_path(&mut self, option: &str, path: Option<&Path>, contents: &[u8]) -> Result<()> {
        let Some(whole) = path.and_then(|path| path.canonicalize().ok()) else {
            self.add(option, path.map(Path::display));
            return Ok(());
        };
        let (name, is_small) = (whole.file_name().unwrap_or_default().to_string_lossy(), contents.is_empty());
        let file = is_small.then(|| files::map(&whole)).transpose()?;
        let key = cache::key(&[option.as_bytes(), name.as_bytes(), file.as_deref().unwrap_or(contents)]);
        let (place, text) = (note_path(&key), whole.to_string_lossy());
        // Without the note, `info` prints the file's name alone.
        if let Some(place) = place.ok().filter(|place| std::fs::read_to_string(place).ok().as_deref() != Some(&text)) {
            let _ = cache::lock(files::parent(&place))
                .and_then(|_lock| files::write_whole(&place, |file| Ok(file.write_all(text.as_bytes())?)));
        }
        self.options.push(Given { option: option.into(), value: name.into(), key: Some(key) });
        Ok(())
    }
}

/// The words of the command that makes `picture` again.
pub fn command(picture: &Path, progress: &Progress) -> Result<Vec<String>> {
    let read = || -> Result<Command> {
        let reader = png::Decoder::new(BufReader::new(std::fs::File::open(picture)?)).read_info()?;
        let latin = reader
            .info()
            .uncompressed_latin1_text
            .iter()
            .find(|chunk| chunk.keyword == KEYWORD)
            .map(|chunk| Ok(chunk.text.clone()));
        let text =
            latin.or_else(|| Some(reader.info().utf8_text.iter().find(|chunk| chunk.keyword == KEYWORD)?.get_text()));
        Ok(serde_json::from_str(&text.context("it has none, so another program or an earlier fewstep saved it")??)?)
    };
    let failure = || {
        format!(
            "cannot read a command from {}; name a PNG that `fewstep generate` wrote, or a model with --model",
            picture.display()
        )
    };
    let mut words = vec!["fewstep".to_owned(), "generate".into()];
    for Given { option, mut value, key } in read().with_context(failure)?.options {
        // A stranger's picture must not choose what is written.
        let is_harmless = option.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-')
            && !["output", "animation"].contains(&option.as_str());
        is_harmless.then_some(()).context("it names an option that fewstep does not record").with_context(failure)?;
        match key.map(|key| {
            note_path(&key)
                .ok()
                .and_then(|note| std::fs::read_to_string(note).ok())
                .filter(|path| Path::new(path).exists())
        }) {
            Some(Some(path)) => value = path,
            Some(None) => {
                progress.note(&format!("this machine does not know where {value} is; give --{option} its path"))
            }
            None => {}
        }
        words.push(format!("--{option}={value}"));
    }
    super::Arguments::try_parse_from(&words)
        .map_err(|error| anyhow::anyhow!("{}", error.kind()))
        .with_context(failure)?;
    Ok(words)
}

/// All that decides the images besides the step count and the seed, as `Name: value` pairs.
fn settings(model: &Pipeline, request: &Request, recipe: &Recipe, precision: Precision) -> Result<String> {
    let (choices, backend) = (recipe.choices, model.device().backend);
    let (manifest, [_, height, width]) = (model.manifest(), model.shape());
    let mut pairs = vec![format!("Sampler: {}", choices.sampler)];
    pairs.extend(choices.spacing.map(|spacing| format!("Spacing: {spacing}")));
    pairs.extend(choices.eta.map(|eta| format!("Eta: {eta}")));
    pairs.extend(choices.degree.map(|degree| format!("Degree: {degree}")));
    pairs.extend(choices.variance.map(|variance| format!("Variance: {variance}")));
    pairs.extend(recipe.cfg_scale.map(|scale| format!("CFG scale: {scale}")));
    for (name, text) in [("Prompt", &request.prompt), ("Negative prompt", &request.negative_prompt)] {
        pairs.extend(
            text.as_ref().map(|text| serde_json::to_string(text).map(|text| format!("{name}: {text}"))).transpose()?,
        );
    }
    pairs.extend(choices.strength.map(|strength| format!("Strength: {strength}")));
    pairs.push(format!(
        "Size: {width}x{height}, Model: {}, Model hash: {}",
        quoted(&manifest.name)?,
        &manifest.weights_hash[..16]
    ));
    if *model.schedule().config() != manifest.schedule {
        pairs.push(format!("Schedule: {}", quoted(&serde_json::to_string(model.schedule().config())?)?));
    }
    pairs.push(format!("Backend: {backend}, Precision: {precision}, Version: fewstep {}", env!("CARGO_PKG_VERSION")));
    Ok(pairs.join(", "))
}

/// A value that could be taken for more pairs is a JSON string.
fn quoted(text: &str) -> Result<String> {
    let is_plain = !text.contains(|letter: char| ",:\"".contains(letter) || letter.is_control());
    Ok(if is_plain { text.into() } else { serde_json::to_string(text)? })
}
