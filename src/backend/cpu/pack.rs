//! A program's weights in the layout of one instruction set and precision, and how they get there.

use std::borrow::Cow;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use ndarray::{ArrayView2, ShapeBuilder};

use super::packed::{self, HEADER_BYTES, PackWriter, PackedWeights};
use super::program::{self, Form, Program, Square, Weight};
use super::target::Target;
use crate::bundle::{Component, Weights, cache};
use crate::kernels::{Engine, Layout, Pool, Unpacked, padded};
use crate::{Progress, Stage};

/// Raise this when the same program and layout pack to other bytes.
const LAYOUT_VERSION: u8 = 4;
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
    /// Those of one evaluation.
    operations: usize,
}

impl<'a> Pack<'a> {
    /// Fits the program to the target, and tells each of its weights where it will lie.
    pub fn lay_out(program: &'a mut Program, network: &Component, target: Target) -> Result<Self> {
        target.specialise(program)?;
        let (layout, weights) = (target.layout()?, program.weights().collect::<Vec<_>>());
        let words = program::lay_out(program.weights(), layout);
        // Image sizes that choose the same algorithms share a pack.
        let key = cache::key(&[&[LAYOUT_VERSION], network.hash.as_bytes(), &serde_json::to_vec(&(layout, &weights))?]);
        let operations = program.steps.iter().map(|step| step.op.describe().1).sum();
        Ok(Self { weights, layout, key, words, operations })
    }

    pub fn file_name(&self) -> String {
        format!("{}-{}.pack", self.layout, self.key)
    }

    pub fn file_len(&self) -> usize {
        packed::file_len(self.words)
    }

    /// Mapping a byte again takes as long as at most 40 operations do, so on large images it costs a few per cent.
    pub fn is_cheap_to_release(&self) -> bool {
        const OPERATIONS_FOR_A_BYTE: usize = 400;
        self.file_len() > 64 << 20 && self.operations / self.file_len() >= OPERATIONS_FOR_A_BYTE
    }

    fn header(&self) -> String {
        format!("{:<HEADER_BYTES$}", format!("{MAGIC}{LAYOUT_VERSION} {}", self.key))
    }

    /// The weights in `file`, if its header and length are this pack's. They are yet to be checked.
    pub fn accept(&self, file: Mmap, releases: bool) -> Option<PackedWeights> {
        (file.len() == self.file_len() && file.starts_with(self.header().as_bytes()))
            .then(|| PackedWeights::new(file, self.words, releases))
    }

    /// Packs a few panels at a time, so memory does not grow with the model.
    pub fn write(&self, stored: &Weights, threads: usize, to: &mut dyn Write, progress: &Progress) -> Result<()> {
        let (engine, mut pool, mut scratch) = (Engine::for_packing(self.layout), Pool::new(threads)?, Vec::new());
        let mut to = PackWriter::new(to, self.header());
        let mut words = Vec::new();
        for weight in &self.weights {
            let values = &*values_of(weight, stored)?;
            match &weight.form {
                Form::Filters(filters) => {
                    ensure!(
                        values.len() == filters.count(),
                        "a convolution has {} weights in place of {}",
                        values.len(),
                        filters.count()
                    );
                    let factors = filters.packed_factors(self.layout, values);
                    to.put(&factors)?;
                    let unpacked = Unpacked { values, factors: &factors };
                    let panels = filters.panels(self.layout);
                    scratch.resize(filters.packing_scratch_len(threads), 0.0);
                    for first in (0..panels).step_by(threads) {
                        let panels = first..panels.min(first + threads);
                        words.resize(panels.len() * filters.panel_len(self.layout), 0.0);
                        filters.pack_panels(
                            (engine, &mut pool),
                            self.layout,
                            unpacked,
                            panels,
                            &mut words,
                            &mut scratch,
                        );
                        to.put(&words)?;
                    }
                }
                Form::Table(len) => to.put(values.get(..*len).context("a table is cut short")?)?,
                Form::Channels(counts) => {
                    words.resize(weight.words().len(), 0.0);
                    spread(values, counts, &mut words);
                    to.put(&words)?;
                }
            }
            stored.release();
            let padding = padded(weight.words().len()) - weight.words().len();
            to.put(&[0.0; padded(1)][..padding])?;
            progress.go_on(Stage::Pack, 4 * padded(weight.words().end), 4 * self.words)?;
        }
        Ok(to.finish()?)
    }
}

/// A weight's values, after any layer that it is passed through.
fn values_of<'a>(weight: &'a Weight, stored: &'a Weights) -> Result<Cow<'a, [f32]>> {
    let values = weight.constant.values(stored);
    let Some(Square { constant, transposed }) = weight.then.as_deref() else { return Ok(values.into()) };
    let width = constant.values(stored).len().isqrt();
    // In f64, so that the order of the sums, which follows the CPU, does not show.
    let matrix = |values: &[f32], transposed: bool| {
        ArrayView2::from_shape((width, values.len() / width.max(1)).set_f(transposed), values)
            .map(|view| view.mapv(f64::from))
    };
    let by_input = matches!(&weight.form, Form::Filters(filters) if filters.transposed);
    let product = matrix(constant.values(stored), *transposed)?.dot(&matrix(values, by_input)?);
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
