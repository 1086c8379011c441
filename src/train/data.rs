//! The pictures to train on. Each is decoded once into a nameless file, so memory does not grow
//! with their number, and a step never waits for a large JPEG.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result};
use half::f16;
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;

use super::Training;
use crate::bundle::files;
use crate::pipeline::Pipeline;
use crate::pipeline::album::Album;
use crate::pipeline::photo::{Decoding, Photo};
use crate::sampler::Generator;

const MOST_HELD_OUT: usize = 32;

/// Equally long runs of values in a nameless file.
struct Records {
    file: BufWriter<File>,
    len: usize,
    count: usize,
}

impl Records {
    fn new(near: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(near).with_context(|| files::cannot_write(near))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 18, file), len: 0, count: 0 })
    }

    fn push(&mut self, values: &[f16], near: &Path) -> Result<()> {
        self.len = values.len();
        self.count += 1;
        self.file.write_all(bytemuck::cast_slice(values)).with_context(|| files::cannot_write(near))
    }

    /// A single record stands for all.
    fn get(&mut self, number: usize) -> Result<Vec<f32>> {
        let mut values = vec![f16::ZERO; self.len];
        self.file.seek(SeekFrom::Start(2 * (number % self.count.max(1)) as u64 * self.len as u64))?;
        self.file
            .get_mut()
            .read_exact(bytemuck::cast_slice_mut(&mut values))
            .context("cannot read the decoded pictures back")?;
        Ok(values.to_f32_vec())
    }
}

pub struct Dataset {
    /// Each picture's pixels or latent, and each caption's encoding or the one that they share.
    parts: [Records; 2],
    count: usize,
    /// The records that are never trained on, in rising order.
    held_out: Vec<usize>,
    /// An epoch, and its order of the other records.
    epoch: Option<usize>,
    order: Vec<u32>,
    pub hash: String,
    /// The first picture's caption, if the model takes one.
    pub caption: Option<String>,
}

impl Dataset {
    /// `near` is a folder on the disk that is to hold the decoded pictures.
    pub fn read(model: &mut Pipeline, training: &Training, decoding: Decoding, near: &Path) -> Result<Self> {
        let shared = training.prompt.as_ref().map(|prompt| model.token_ids(prompt, "--prompt")).transpose()?;
        let has_captions = model.manifest().text.is_some() && shared.is_none();
        let album = Album::list(&training.data, has_captions)?;
        // A caption that is missing or too long ends the run before any picture is encoded.
        let captions = album.paths.iter().filter(|_| has_captions).map(|path| {
            read_caption(model, path)
                .or_else(|error| Photo::open(path, decoding).map_or(Ok(Default::default()), |_| Err(error)))
        });
        let (captions, mut used) = (captions.collect::<Result<Vec<_>>>()?, Vec::new());
        let (mut images, mut contexts, mut hasher) = (Records::new(near)?, Records::new(near)?, blake3::Hasher::new());
        album.read(model, decoding, |model, number, image| {
            let mut halves = Vec::<f16>::from_f32_slice(&image);
            hasher.update(bytemuck::cast_slice(&halves));
            if let Some(caption @ (_, ids)) = captions.get(number) {
                hasher.update(bytemuck::cast_slice(ids));
                used.push(caption);
            }
            if model.manifest().latent.is_some() {
                halves = Vec::from_f32_slice(&model.encode(image)?.mean);
            }
            images.push(&halves, near)
        })?;
        // With little memory, only one network runs at a time.
        for ids in shared.iter().chain(used.iter().map(|(_, ids)| ids)) {
            contexts.push(&Vec::from_f32_slice(&model.context(ids)?), near)?;
        }
        images.file.flush().and_then(|()| contexts.file.flush()).with_context(|| files::cannot_write(near))?;
        model.networks().stop_encoders();
        hasher.update(training.prompt.as_deref().unwrap_or_default().as_bytes());
        let (count, progress) = (images.count, model.progress());
        let held = (count / 10).min(MOST_HELD_OUT);
        progress.note(&match held {
            0 => "with so few, none is held out, and the held-out loss is that of the pictures trained on".into(),
            _ => format!("{held} of them are held out, to measure the loss on"),
        });
        Ok(Self {
            parts: [images, contexts],
            caption: training.prompt.clone().or(used.first().map(|(text, _)| text.clone())),
            count,
            held_out: (0..held).map(|index| (2 * index + 1) * count / (2 * held)).collect(),
            epoch: None,
            order: Vec::new(),
            hash: hasher.finalize().to_hex().to_string(),
        })
    }

    /// The record that is trained on as number `draw` of a run. Each epoch has every record once.
    pub fn drawn(&mut self, seed: u64, draw: usize) -> usize {
        let trained = self.count - self.held_out.len();
        if self.epoch.replace(draw / trained) != self.epoch {
            let mut generator = Generator::new(seed.wrapping_mul(1_000_003).wrapping_add((draw / trained) as u64));
            self.order =
                (0..self.count).filter(|record| !self.held_out.contains(record)).map(|record| record as u32).collect();
            for last in (1..trained).rev() {
                self.order.swap(last, (f64::from(generator.uniform()) * (last + 1) as f64) as usize);
            }
        }
        self.order[draw % trained] as usize
    }

    /// The record that is tested on as number `draw`.
    pub fn tested(&self, draw: usize) -> usize {
        self.held_out.get(draw % self.held_out.len().max(1)).copied().unwrap_or(draw % self.count)
    }

    /// A picture's pixels or latent, and its caption's encoding if the model takes one.
    pub fn record(&mut self, record: usize) -> Result<[Vec<f32>; 2]> {
        Ok([self.parts[0].get(record)?, self.parts[1].get(record)?])
    }
}

/// The text of the `.txt` file beside a picture, and its token ids.
fn read_caption(model: &mut Pipeline, picture: &Path) -> Result<(String, Vec<u32>)> {
    let path = ["txt", "TXT", "Txt"]
        .map(|extension| picture.with_extension(extension))
        .into_iter()
        .find(|path| path.is_file());
    let missing = || {
        format!(
            "{} has no caption; write one in a .txt file of the same name, or give --prompt for all",
            picture.display()
        )
    };
    let path = path.with_context(missing)?;
    let text = files::read_text(&path)?.trim().to_owned();
    model.token_ids(&text, &format!("the caption in {}", path.display())).map(|ids| (text, ids))
}
