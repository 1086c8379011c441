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
use crate::Stage;
use crate::bundle::files;
use crate::pipeline::Pipeline;
use crate::pipeline::{album, photo};
use crate::sampler::Generator;

const MOST_HELD_OUT: usize = 32;

pub struct Dataset {
    file: File,
    /// Values in one picture's record: its pixels or its latent, and then its caption's encoding.
    len: usize,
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
    pub fn read(model: &mut Pipeline, training: &Training, near: &Path) -> Result<Self> {
        let (shape, progress, folder) = (model.shape(), model.progress().clone(), &training.data);
        let shared = training
            .prompt
            .as_ref()
            .map(|prompt| model.token_ids(prompt, "--prompt").and_then(|ids| model.context(&ids)))
            .transpose()?;
        let (has_captions, mut caption, mut len) =
            (model.manifest().text.is_some() && shared.is_none(), training.prompt.clone(), 0);
        let mut total = 0;
        album::for_each_picture(folder, false, |path, _| {
            // A caption that is missing or too long ends the run before any picture is encoded.
            if has_captions && photo::open(&path).is_ok() {
                let (text, _) = read_caption(model, &path)?;
                caption.get_or_insert(text);
            }
            total += 1;
            Ok(())
        })?;
        let file = tempfile::tempfile_in(near).with_context(|| files::cannot_write(near))?;
        let (mut writer, mut hasher, mut done, mut count) = (BufWriter::new(&file), blake3::Hasher::new(), 0, 0);
        let skipped = album::for_each_picture(folder, has_captions, |path, skipped| {
            progress.check()?;
            match photo::open(&path) {
                Ok(picture) => {
                    let image: Vec<f32> = photo::to_image(&picture, shape)?.into_iter().collect();
                    let ids = has_captions.then(|| read_caption(model, &path)).transpose()?.map(|(_, ids)| ids);
                    hasher
                        .update(bytemuck::cast_slice(&Vec::<f16>::from_f32_slice(&image)))
                        .update(bytemuck::cast_slice(ids.as_deref().unwrap_or_default()));
                    let mut values = model.encode(image)?.mean;
                    values.extend(ids.map_or(Ok(shared.clone().unwrap_or_default()), |ids| model.context(&ids))?);
                    let record = Vec::<f16>::from_f32_slice(&values);
                    len = record.len();
                    writer.write_all(bytemuck::cast_slice(&record)).with_context(|| files::cannot_write(near))?;
                    count += 1;
                }
                Err(error) => skipped.add("damaged", error),
            }
            done += 1;
            progress.advance(Stage::Read, done, total);
            Ok(())
        })?;
        writer.flush().with_context(|| files::cannot_write(near))?;
        drop(writer);
        model.networks().stop_encoders();
        hasher.update(training.prompt.as_deref().unwrap_or_default().as_bytes());
        skipped.report(count, folder, &progress)?;
        let held = (count / 10).min(MOST_HELD_OUT);
        progress.note(&match held {
            0 => "with so few, none is held out, and the held-out loss is that of the pictures trained on".into(),
            _ => format!("{held} of them are held out, to measure the loss on"),
        });
        Ok(Self {
            file,
            len,
            caption,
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

    pub fn record(&mut self, record: usize) -> Result<Vec<f32>> {
        let mut values = vec![f16::ZERO; self.len];
        self.file.seek(SeekFrom::Start(2 * record as u64 * self.len as u64))?;
        self.file.read_exact(bytemuck::cast_slice_mut(&mut values)).context("cannot read the decoded pictures back")?;
        Ok(values.to_f32_vec())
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
