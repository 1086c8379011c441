//! A program's weights in the layout of one instruction set and precision, as one mappable file.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use ndarray::{ArrayView2, ShapeBuilder};

use super::program::{self, Constant, Form, Program, Square, Weight};
use super::target::Target;
use crate::bundle::{Component, Weights, cache, files};
use crate::kernels::{Engine, Layout, Pool, padded};
use crate::{Progress, Stage};

/// Raise this when the same program and layout pack to other bytes.
const LAYOUT_VERSION: u8 = 3;
const HEADER_BYTES: usize = 64;
const MAGIC: &str = "fewstep pack ";

/// Whether a file is a pack that only an earlier release reads.
pub fn is_outdated(path: &Path) -> bool {
    let version = || {
        let mut header = [0; HEADER_BYTES];
        File::open(path).and_then(|mut file| file.read_exact(&mut header)).ok()?;
        str::from_utf8(&header).ok()?.strip_prefix(MAGIC)?.split_once(' ')?.0.parse::<u8>().ok()
    };
    version().is_some_and(|version| version < LAYOUT_VERSION)
}

/// A file of packed weights that may not exist yet.
pub struct Pack<'a> {
    weights: Vec<&'a Weight>,
    layout: Layout,
    key: String,
    words: usize,
}

impl<'a> Pack<'a> {
    /// Fits the program to the target, and tells each of its weights where it will lie.
    pub fn lay_out(program: &'a mut Program, network: &Component, target: Target) -> Result<Self> {
        target.specialise(program)?;
        let (layout, weights) = (target.layout()?, program.weights().collect::<Vec<_>>());
        let words = program::lay_out(program.weights(), layout);
        // Image sizes that choose the same algorithms share a pack.
        let key = cache::key(&[&[LAYOUT_VERSION], network.hash.as_bytes(), &serde_json::to_vec(&(layout, &weights))?]);
        Ok(Self { weights, layout, key, words })
    }

    pub fn file_name(&self) -> String {
        format!("{}-{}.pack", self.layout, self.key)
    }

    pub fn file_len(&self) -> usize {
        HEADER_BYTES + 4 * self.words
    }

    fn header(&self) -> String {
        format!("{:<HEADER_BYTES$}", format!("{MAGIC}{LAYOUT_VERSION} {}", self.key))
    }

    /// The weights in `file`, if its header and length are this pack's.
    pub fn accept(&self, file: Mmap) -> Option<PackedWeights> {
        // It is only advice.
        #[cfg(target_os = "linux")]
        let _ = file.advise(memmap2::Advice::HugePage);
        (file.len() == self.file_len() && file.starts_with(self.header().as_bytes()))
            .then_some(PackedWeights { file, is_stored: true })
    }

    /// Packs a few panels at a time, so memory does not grow with the model.
    pub fn write(&self, network: &Component, threads: usize, to: &mut dyn Write, progress: &Progress) -> Result<()> {
        let stored = network.verified_weights()?;
        let (engine, mut pool, mut scratch) = (Engine::for_packing(self.layout), Pool::new(threads)?, Vec::new());
        let (mut to, mut words) = (InHugePages { to, pending: self.header().into() }, Vec::new());
        for weight in &self.weights {
            let values = &*values_of(weight, &stored)?;
            match &weight.form {
                Form::Filters(filters) => {
                    ensure!(
                        values.len() == filters.count(),
                        "a convolution has {} weights in place of {}",
                        values.len(),
                        filters.count()
                    );
                    let panels = filters.panels(self.layout);
                    scratch.resize(filters.packing_scratch_len(threads), 0.0);
                    for first in (0..panels).step_by(threads) {
                        let panels = first..panels.min(first + threads);
                        words.resize(panels.len() * filters.panel_len(self.layout), 0.0);
                        filters.pack((engine, &mut pool), self.layout, (values, panels), &mut words, &mut scratch);
                        to.put(bytemuck::cast_slice(&words))?;
                    }
                }
                Form::Table(len) => {
                    to.put(bytemuck::cast_slice(values.get(..*len).context("a table is cut short")?))?
                }
                Form::Channels(counts) => {
                    words.resize(weight.words().len(), 0.0);
                    spread(values, counts, &mut words);
                    to.put(bytemuck::cast_slice(&words))?;
                }
            }
            stored.release();
            let padding = padded(weight.words().len()) - weight.words().len();
            to.put(&[0; 4 * padded(1)][..4 * padding])?;
            progress.go_on(Stage::Pack, 4 * padded(weight.words().end), 4 * self.words)?;
        }
        Ok(to.to.write_all(&to.pending)?)
    }
}

/// Linux caches a file in pages as large as the writes that made it. Huge ones are far quicker to map.
struct InHugePages<'a> {
    to: &'a mut dyn Write,
    pending: Vec<u8>,
}

impl InHugePages<'_> {
    fn put(&mut self, mut bytes: &[u8]) -> std::io::Result<()> {
        const PAGE: usize = 2 << 20;
        while let Some((first, rest)) = bytes.split_at_checked(PAGE - self.pending.len()) {
            self.pending.extend(first);
            self.to.write_all(&self.pending)?;
            self.pending.clear();
            bytes = rest;
        }
        self.pending.extend(bytes);
        Ok(())
    }
}

/// A weight's values, after any layer that it is passed through.
fn values_of<'a>(weight: &'a Weight, stored: &'a Weights) -> Result<Cow<'a, [f32]>> {
    let read = |constant: &'a Constant| match constant {
        Constant::Stored(name) => stored.values(name),
        Constant::Inline(values) => values,
    };
    let values = read(&weight.constant);
    let Some(Square { constant, transposed }) = weight.then.as_deref() else { return Ok(values.into()) };
    let width = read(constant).len().isqrt();
    // In f64, so that the order of the sums, which follows the CPU, does not show.
    let matrix = |values: &[f32], transposed: bool| {
        ArrayView2::from_shape((width, values.len() / width.max(1)).set_f(transposed), values)
            .map(|view| view.mapv(f64::from))
    };
    let by_input = matches!(&weight.form, Form::Filters(filters) if filters.transposed);
    let product = matrix(read(constant), *transposed)?.dot(&matrix(values, by_input)?);
    Ok(if by_input { product.t() } else { product.view() }.iter().map(|&value| value as f32).collect())
}

/// One value for each padded channel, from one for each channel or for each equal group of them.
pub fn spread(values: &[f32], counts: &[usize], mut words: &mut [f32]) {
    let group = counts.iter().sum::<usize>() / values.len().max(1);
    let mut channels = values.iter().flat_map(|&value| std::iter::repeat_n(value, group));
    words.fill(0.0);
    for &count in counts {
        let (source, rest) = words.split_at_mut(padded(count));
        source[..count].iter_mut().zip(&mut channels).for_each(|(word, value)| *word = value);
        words = rest;
    }
}

pub struct PackedWeights {
    pub file: Mmap,
    /// Whether it maps a file, from which released pages come back.
    pub is_stored: bool,
}

impl PackedWeights {
    pub fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.file[HEADER_BYTES..])
    }

    /// Takes all that has been read out of this process's memory, and has the system fetch these words meanwhile.
    pub fn move_on(&self, ahead: Range<usize>) {
        if self.is_stored {
            files::release(&self.file, 0..self.file.len());
            // It is only advice.
            #[cfg(unix)]
            let _ = self.file.advise_range(memmap2::Advice::WillNeed, HEADER_BYTES + 4 * ahead.start, 4 * ahead.len());
        }
    }
}
