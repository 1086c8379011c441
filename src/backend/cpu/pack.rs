//! A program's weights in the layout of one instruction set and precision, and how they get there.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc::SyncSender;

use anyhow::{Context, Result, ensure};
use ndarray::{ArrayView2, ShapeBuilder};

use super::embedding_table::EmbeddingTable;
use super::guard;
use super::operator::parameters::{Parameters, constant_values, current_values};
use super::packed::{self, HEADER_BYTES, PackBytes, PackedWeights, PageSender};
use super::program::Program;
use super::target::Target;
use super::weight::{self, Form, Projection, Weight};
use crate::backend::threads::SharedPool;
use crate::bundle::{Component, cache, derived};
use crate::kernels::{Engine, Filters, Layout, Panels, UnpackedWeights, padded};
use crate::progress::{Progress, Stage};
use crate::tensor::{MappedTensor, TensorMap};

/// A part of the key of a pack. Raise it when the same program and layout pack to other bytes, or get another key.
/// Packs of earlier versions are then deleted from the cache. Those of a bundle that has only packs must
/// still be read, or converted with the help of their [`Pack::contents`].
pub const LAYOUT_VERSION: u8 = 6;
/// The huge pages that may wait to be written.
const PAGES_IN_FLIGHT: usize = 16;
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
    /// What packs it. The portable one has no fused multiply-add, so its last bits differ from the native one's.
    pub engine: Engine,
    key: String,
    pub file_name: String,
    /// Its layout and its weights in their order, as JSON.
    pub contents: Vec<u8>,
    words: usize,
    /// Those of one evaluation.
    operations: usize,
}

impl<'a> Pack<'a> {
    /// Fits the program to the target, and tells each of its weights where it will lie.
    pub fn lay_out(program: &'a mut Program, component: &Component, target: Target) -> Result<Self> {
        target.specialise(program)?;
        let layout = target.layout()?;
        let weights: Vec<&Weight> = program.weights().collect();
        let words = weight::lay_out(program.weights(), layout);
        // Image sizes share a pack if it is lean, or if they choose the same algorithms.
        let identities: Vec<Weight> = weights.iter().map(|weight| weight.identity()).collect();
        let contents = serde_json::to_vec(&(layout, identities))?;
        let key = cache::key(&[&[LAYOUT_VERSION], component.info.weights_hash.as_bytes(), &contents]);
        let operations = program.steps.iter().map(|step| step.op.operations()).sum();
        let file_name = derived::name(component, &format!("{layout}-{key}.pack"));
        Ok(Self { weights, layout, engine: Engine::for_packing(layout), key, file_name, contents, words, operations })
    }

    pub fn file_len(&self) -> usize {
        packed::file_len(self.words)
    }

    /// Whether to release the weights behind the running layer even where memory is not short. Mapping a byte again
    /// takes as long as at most 40 operations do, so on large images it costs a few per cent.
    pub fn is_cheap_to_release(&self) -> bool {
        const OPERATIONS_FOR_A_BYTE: usize = 1000;
        self.file_len() > 64 << 20 && self.operations / self.file_len() >= OPERATIONS_FOR_A_BYTE
    }

    fn header(&self) -> String {
        format!("{:<HEADER_BYTES$}", format!("{MAGIC}{LAYOUT_VERSION} {}", self.key))
    }

    /// The weights in `bytes`, if their header and length are this pack's. They are yet to be checked.
    pub fn accept(&self, bytes: PackBytes) -> Option<PackedWeights> {
        let is_this_pack = bytes.len() == self.file_len() && bytes.starts_with(self.header().as_bytes());
        is_this_pack.then(|| PackedWeights::new(bytes, self.words))
    }

    /// Converts one tensor at a time and packs a few panels at a time, so memory does not grow with the model.
    pub fn write(&self, stored: &TensorMap, pool: &SharedPool, to: &mut dyn Write, progress: &Progress) -> Result<()> {
        // Writing takes as long as reading and balancing, so another thread does that meanwhile.
        let (sender, pages) = std::sync::mpsc::sync_channel(PAGES_IN_FLIGHT);
        std::thread::scope(|scope| {
            let packing =
                std::thread::Builder::new().spawn_scoped(scope, || self.pack(stored, pool, sender, progress))?;
            let written = packed::write_pages(pages, to);
            let packed = packing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            // A failed write ends the packing too, and says more.
            written?;
            packed
        })
    }

    fn pack(&self, stored: &TensorMap, pool: &SharedPool, to: SyncSender<Vec<u8>>, progress: &Progress) -> Result<()> {
        let mut packer = Packer {
            layout: self.layout,
            engine: self.engine,
            pool,
            writer: PageSender::new(to, self.header()),
            words: Vec::new(),
            scratch: Vec::new(),
        };
        let mut converted = Vec::new();
        for weight in &self.weights {
            guard::own_code(|| packer.put_weight(weight, stored, &mut converted))?;
            stored.release();
            progress.go_on(Stage::Pack, 4 * padded(weight.words().end), 4 * self.words)?;
        }
        Ok(packer.writer.finish()?)
    }
}

struct Packer<'a> {
    layout: Layout,
    engine: Engine,
    pool: &'a SharedPool,
    writer: PageSender,
    /// Packed words on their way to the writer.
    words: Vec<f32>,
    scratch: Vec<f32>,
}

impl Packer<'_> {
    /// `converted` is room for a tensor that is not stored as `f32`.
    fn put_weight(&mut self, weight: &Weight, stored: &TensorMap, converted: &mut Vec<f32>) -> Result<()> {
        match &weight.form {
            Form::Filters(filters) => self.put_filters(filters, final_values(weight, stored, converted)?)?,
            Form::Channels(counts) => {
                self.words.resize(weight.words().len(), 0.0);
                weight::pack_channels(final_values(weight, stored, converted)?, counts, &mut self.words);
                self.writer.put(&self.words)?;
            }
            Form::Table(table) => {
                let is_whole = |tensor: &&MappedTensor| tensor.len() == table.rows * table.channels;
                let tensor = weight.name().and_then(|name| stored.get(name)).filter(is_whole);
                self.put_table(*table, tensor.context("a table is cut short")?, converted)?;
            }
        }
        let padding = padded(weight.words().len()) - weight.words().len();
        Ok(self.writer.put(&[0.0; padded(1)][..padding])?)
    }

    fn put_filters(&mut self, filters: &Filters, values: &[f32]) -> Result<()> {
        let count = filters.count();
        ensure!(values.len() == count, "a convolution has {} weights in place of {count}", values.len());
        let layout = self.layout;
        let factors = filters.packed_factors(layout, values);
        self.writer.put(&factors)?;
        let weights = UnpackedWeights { values, factors: &factors };
        let threads = self.pool.with(|pool| pool.threads())?;
        self.scratch.resize(filters.packing_scratch_len(threads), 0.0);
        let panel_count = filters.panels(layout);
        for first in (0..panel_count).step_by(threads) {
            let panels = Panels { layout, range: first..panel_count.min(first + threads) };
            self.words.resize(panels.range.len() * filters.packed_panel_len(layout), 0.0);
            self.pool.with(|pool| {
                filters.pack_panels(self.engine, pool, weights, panels, &mut self.words, &mut self.scratch)
            })?;
            self.writer.put(&self.words)?;
        }
        Ok(())
    }

    /// A table may be most of its network, so it is converted in parts.
    fn put_table(&mut self, table: EmbeddingTable, tensor: &MappedTensor, converted: &mut Vec<f32>) -> Result<()> {
        // A multiple of every quantised type's block.
        const ROWS_AT_ONCE: usize = 256;
        for first in (0..table.rows).step_by(ROWS_AT_ONCE) {
            let rows = ROWS_AT_ONCE.min(table.rows - first);
            converted.resize(rows * table.channels, 0.0);
            tensor.decode_part(first * table.channels, converted);
            self.words.resize(rows * table.row_len(), 0.0);
            table.pack(converted, &mut self.words);
            self.writer.put(&self.words)?;
        }
        Ok(())
    }
}

/// A weight's values as `f32`, multiplied by its projection if it has one. They may be made in `scratch`.
pub fn final_values<'a>(
    weight: &'a Weight,
    stored: &'a dyn Parameters,
    scratch: &'a mut Vec<f32>,
) -> Result<&'a [f32]> {
    let Some(Projection { constant, transposed }) = weight.projection.as_deref() else {
        return Ok(current_values(weight, stored, scratch));
    };
    let projection = constant_values(constant, stored, scratch).to_vec();
    let width = projection.len().isqrt();
    // In f64, so that the order of the sums, which follows the CPU, does not show.
    let matrix = |values: &[f32], transposed: bool| {
        let shape = (width, values.len() / width.max(1)).set_f(transposed);
        ArrayView2::from_shape(shape, values).map(|view| view.mapv(f64::from))
    };
    let is_transposed = weight.filters().is_some_and(|filters| filters.transposed);
    let product =
        matrix(&projection, *transposed)?.dot(&matrix(current_values(weight, stored, scratch), is_transposed)?);
    let in_stored_order = if is_transposed { product.t() } else { product.view() };
    scratch.clear();
    scratch.extend(in_stored_order.iter().map(|&value| value as f32));
    Ok(scratch)
}
