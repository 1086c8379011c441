//! The pictures to train on. Each is decoded once into a nameless file, so memory does not grow
//! with their number, and a step never waits for a large JPEG.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::bundle::files;
use crate::pipeline::{album, photo};
use crate::sampler::Generator;
use crate::{Model, Stage};

const MOST_HELD_OUT: usize = 32;

pub struct Dataset {
    file: File,
    /// Values in one picture's record.
    len: usize,
    count: usize,
    /// The records that are never trained on, in rising order.
    held_out: Vec<usize>,
    /// An epoch, and its order of the other records.
    epoch: Option<usize>,
    order: Vec<u32>,
    pub hash: String,
}

impl Dataset {
    /// `near` is a folder on the disk that is to hold the decoded pictures.
    pub fn read(model: &mut Model, folder: &Path, near: &Path) -> Result<Self> {
        let (shape, progress) = (model.shape(), model.progress().clone());
        let mut total = 0;
        album::for_each_picture(folder, false, |_, _| {
            total += 1;
            Ok(())
        })?;
        let file = tempfile::tempfile_in(near).with_context(|| files::cannot_write(near))?;
        let (mut writer, mut hasher, mut done, mut count) = (BufWriter::new(&file), blake3::Hasher::new(), 0, 0);
        let skipped = album::for_each_picture(folder, false, |path, skipped| {
            progress.check()?;
            match photo::open(&path) {
                Ok(picture) => {
                    let record: Vec<f16> = photo::to_image(&picture, shape)?.into_iter().map(f16::from_f32).collect();
                    hasher.update(bytemuck::cast_slice(&record));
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
        skipped.report(count, folder, &progress)?;
        let held = (count / 10).min(MOST_HELD_OUT);
        progress.note(&match held {
            0 => "with so few, none is held out, and the held-out loss is that of the pictures trained on".into(),
            _ => format!("{held} of them are held out, to measure the loss on"),
        });
        Ok(Self {
            file,
            len: shape.iter().product(),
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
