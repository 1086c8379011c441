//! Equally long runs of values, kept as fp16 in a nameless file.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::files;

pub struct Records {
    file: BufWriter<File>,
    folder: PathBuf,
    record_len: usize,
    pub count: usize,
}

impl Records {
    /// `folder` is on the disk that is to hold them.
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).with_context(|| files::cannot_write(folder))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 18, file), folder: folder.into(), record_len: 0, count: 0 })
    }

    pub fn push(&mut self, values: &[f16]) -> Result<()> {
        self.record_len = values.len();
        self.count += 1;
        self.file.write_all(bytemuck::cast_slice(values)).with_context(|| files::cannot_write(&self.folder))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().with_context(|| files::cannot_write(&self.folder))
    }

    /// A single record stands for all.
    pub fn get(&mut self, number: usize) -> Result<Vec<f32>> {
        let mut values = vec![f16::ZERO; self.record_len];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        self.file.seek(SeekFrom::Start((number % self.count.max(1)) as u64 * bytes.len() as u64))?;
        self.file.get_mut().read_exact(bytes).context("cannot read the decoded pictures back")?;
        Ok(values.to_f32_vec())
    }
}
