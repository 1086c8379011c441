//! The pictures to train on. Each is decoded once into a nameless file, so memory does not grow
//! with their number, and a step never waits for a large JPEG.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use half::f16;
use half::vec::HalfFloatVecExt;

use super::options::Training;
use super::records::Records;
use crate::bundle::names::{CONTROL, MANIFEST, MASK};
use crate::bundle::{Input, Manifest, Values};
use crate::error::{Field, message, require};
use crate::family::{Conditioning, Prepared};
use crate::files;
use crate::picture::{Decoding, ImageFolder, Photo};
use crate::pipeline::Session;
use crate::sampler::Generator;

const MOST_HELD_OUT: usize = 32;

pub struct Dataset {
    /// Each picture's pixels or latent.
    samples: Records,
    /// For each of the denoiser's other inputs, a record for each picture or one that they share.
    conditioning: BTreeMap<String, Records>,
    /// The records that are never trained on, in rising order.
    held_out: Vec<usize>,
    /// An epoch, and its order of the other records.
    epoch: Option<usize>,
    order: Vec<u32>,
    pub hash: String,
    /// The first picture's caption, if the model takes one.
    pub caption: Option<String>,
}

#[derive(Default)]
struct Caption {
    text: String,
    prepared: Prepared,
}

impl Dataset {
    /// `near` is a folder on the disk that is to hold the decoded pictures.
    pub fn read(session: &mut Session, training: &Training, decoding: Decoding, near: &Path) -> Result<Self> {
        let has_input = |name: &str| session.manifest().denoiser_input(name).is_some();
        require!(!has_input(MASK), "this is an inpainting model, and training makes no masks; train its base model");
        require!(!has_input(CONTROL), "training takes no ", Field::ControlNet, "; train the model without it");
        let shared = session.prepare(training.prompt.as_deref(), Field::Prompt)?;
        let has_captions = session.model().family.takes_prompt() && training.prompt.is_none();
        let folder = ImageFolder::list(&training.data, has_captions, |folder| folder.join(MANIFEST).exists())?;
        // A caption that is missing or too long ends the run before any picture is encoded.
        let captions = if has_captions { read_captions(session, &folder.paths, decoding)? } else { Vec::new() };

        let mut samples = Records::new(near)?;
        let mut used_captions = Vec::new();
        let mut hasher = blake3::Hasher::new();
        let progress = session.progress().clone();
        folder.read(&session.read_options(decoding), &progress, |number, image| {
            let mut halves = Vec::<f16>::from_f32_slice(&image);
            hasher.update(bytemuck::cast_slice(&halves));
            if let Some(caption) = captions.get(number) {
                hash_ids(&mut hasher, &caption.prepared, session.manifest());
                used_captions.push(caption);
            }
            if session.manifest().latent.is_some() {
                halves = Vec::from_f32_slice(&session.encode_image(image)?.mean);
            }
            samples.push(&halves)
        })?;
        samples.flush()?;
        hasher.update(training.prompt.as_deref().unwrap_or_default().as_bytes());

        // Only now, because with little memory one network runs at a time.
        let prepared =
            if has_captions { used_captions.iter().map(|caption| &caption.prepared).collect() } else { vec![&shared] };
        let conditioning = encode_all(session, &prepared, near)?;
        session.release_encoders();

        let count = samples.count;
        let held = (count / 10).min(MOST_HELD_OUT);
        progress.note(match held {
            0 => "with so few, none is held out, and the held-out loss is that of the pictures trained on".into(),
            _ => format!("{held} of them are held out, to measure the loss on"),
        });
        Ok(Self {
            samples,
            conditioning,
            caption: training.prompt.clone().or(used_captions.first().map(|caption| caption.text.clone())),
            held_out: (0..held).map(|index| (2 * index + 1) * count / (2 * held)).collect(),
            epoch: None,
            order: Vec::new(),
            hash: hasher.finalize().to_hex().to_string(),
        })
    }

    /// The record that is trained on as number `draw` of a run. Each epoch has every record once.
    pub fn training_record(&mut self, seed: u64, draw: usize) -> usize {
        let trained = self.samples.count - self.held_out.len();
        let epoch = draw / trained;
        if self.epoch != Some(epoch) {
            self.epoch = Some(epoch);
            self.shuffle(Generator::new(seed.wrapping_mul(1_000_003).wrapping_add(epoch as u64)));
        }
        self.order[draw % trained] as usize
    }

    fn shuffle(&mut self, mut generator: Generator) {
        let records = (0..self.samples.count).filter(|record| !self.held_out.contains(record));
        self.order = records.map(|record| record as u32).collect();
        for last in (1..self.order.len()).rev() {
            self.order.swap(last, (f64::from(generator.uniform()) * (last + 1) as f64) as usize);
        }
    }

    /// The record that the held-out loss is measured on as number `draw`.
    pub fn validation_record(&self, draw: usize) -> usize {
        if self.held_out.is_empty() { draw % self.samples.count } else { self.held_out[draw % self.held_out.len()] }
    }

    /// A picture's pixels or latent.
    pub fn sample(&mut self, record: usize) -> Result<Vec<f32>> {
        self.samples.get(record)
    }

    /// The denoiser's other inputs for these records, one after another.
    pub fn conditioning(&mut self, records: impl Iterator<Item = usize> + Clone) -> Result<Conditioning> {
        let mut inputs = Conditioning::new();
        for (name, stored) in &mut self.conditioning {
            let each: Vec<Vec<f32>> = records.clone().map(|record| stored.get(record)).collect::<Result<_>>()?;
            inputs.push(Input::floats(name.clone(), each.concat()));
        }
        Ok(inputs)
    }
}

/// As 32-bit numbers, which is how the hashes of stored runs have them.
fn hash_ids(hasher: &mut blake3::Hasher, prepared: &Prepared, manifest: &Manifest) {
    let len = manifest.text.as_ref().map_or(0, |text| text.tokens);
    for prompt in &prepared.prompts {
        for chunk in &prompt.chunks {
            hasher.update(bytemuck::cast_slice(&prompt.ids(chunk, len)));
        }
    }
}

fn encode_all(session: &mut Session, prepared: &[&Prepared], near: &Path) -> Result<BTreeMap<String, Records>> {
    let mut by_input = BTreeMap::new();
    for prepared in prepared {
        for input in session.encode(prepared)? {
            let Values::F32(values) = &input.values else {
                bail!("the denoiser's input `{}` holds integers, and training takes only floats", input.name)
            };
            let records = match by_input.entry(input.name.to_string()) {
                Entry::Occupied(records) => records.into_mut(),
                Entry::Vacant(place) => place.insert(Records::new(near)?),
            };
            records.push(&Vec::from_f32_slice(values))?;
        }
    }
    by_input.values_mut().try_for_each(Records::flush)?;
    Ok(by_input)
}

fn read_captions(session: &mut Session, pictures: &[PathBuf], decoding: Decoding) -> Result<Vec<Caption>> {
    let read = |picture: &PathBuf| match read_caption(session, picture) {
        // A picture that will be skipped needs none.
        Err(_) if Photo::open_as(picture, decoding).is_err() => Ok(Caption::default()),
        result => result,
    };
    pictures.iter().map(read).collect()
}

/// From the `.txt` file beside a picture.
fn read_caption(session: &mut Session, picture: &Path) -> Result<Caption> {
    let candidates = ["txt", "TXT", "Txt"].map(|extension| picture.with_extension(extension));
    let path = candidates.into_iter().find(|path| path.is_file()).with_context(|| {
        message!(
            picture.display(),
            " has no caption; write one in a .txt file of the same name, or give ",
            Field::Prompt,
            " for all"
        )
    })?;
    let text = files::read_text(&path)?.trim().to_owned();
    let prepared = session.prepare(Some(&text), format!("the caption in {}", path.display()))?;
    Ok(Caption { text, prepared })
}
