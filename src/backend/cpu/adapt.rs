//! Turns adapters' changes into an overlay for a packed program.
//!
//! A low-rank change to a fused layer becomes a branch beside it, which needs none of the model's own weights unless it
//! is a DoRA. Any other change is merged into its one tensor, which is packed again in memory.

use anyhow::{Context, Result, ensure};
use tract_onnx::pb::ModelProto;

use super::guard;
use super::ops::Op;
use super::overlay::{Merged, Overlay, Patch};
use super::pack::final_values;
use super::program::Program;
use super::weight::{self, Constant, Form, Weight};
use crate::backend::threads::{SharedPool, start_pool};
use crate::bundle::{Component, onnx};
use crate::checkpoint::adapter::{AdaptedTensors, WeightChanges};
use crate::kernels::{AlignedBuffer, Branch, Compact, Conv, Engine, Pool, UnpackedWeights};
use crate::progress::Progress;
use crate::tensor::TensorMap;

pub struct OverlayRequest<'a> {
    pub component: &'a Component,
    pub changes: &'a WeightChanges,
    pub engine: Engine,
    pub pool: &'a SharedPool,
    pub progress: &'a Progress,
}

/// One thread's means of packing. An adapter's layers are many and small, so each thread takes whole ones.
struct Worker {
    pool: Pool,
    values: Vec<f32>,
    scratch: Vec<f32>,
}

/// A weight that is changed, and what has been made for it so far.
struct Job<'a> {
    weight: &'a Weight,
    patch: Result<Option<Patch>>,
}

impl OverlayRequest<'_> {
    /// `pack` holds the weights of `program`, laid out for the engine.
    pub fn overlay(&self, program: &Program, pack: &[f32]) -> Result<Overlay> {
        let changed = program.weights().filter(|weight| self.affects(weight));
        let mut jobs: Vec<Job> = changed.map(|weight| Job { weight, patch: Ok(None) }).collect();
        let base = if self.changes.has_magnitudes() { self.tensors()?.base } else { TensorMap::default() };
        self.run(&mut jobs, |worker, weight| {
            let branch = self.branch(worker, weight, &pack[weight.words()], &base);
            base.release();
            Ok(branch.map(Patch::Branch))
        })?;
        if jobs.iter().any(Job::is_open) {
            let tensors = self.tensors()?;
            self.run(&mut jobs, |worker, weight| {
                let merged = worker.pack_merged(self.engine, weight, off_grid(program, weight), &tensors);
                tensors.base.release();
                Ok(Some(Patch::Merged(merged?)))
            })?;
        }
        let mut overlay = Overlay::default();
        for Job { weight, patch } in jobs {
            overlay.insert(weight, patch?.context("a layer was left out")?);
        }
        Ok(overlay)
    }

    /// Merges the changes into the weights that tract reads, which lie in its graph.
    pub fn merge_stock_weights(&self, model: &mut ModelProto) -> Result<()> {
        let initializers = &mut model.graph.get_or_insert_default().initializer;
        if !initializers.iter().any(|tensor| self.changes.affects(&tensor.name)) {
            return Ok(());
        }
        let tensors = self.tensors()?;
        for tensor in initializers {
            if let Some(values) = tensors.changed_values(&tensor.name) {
                *tensor = onnx::tensor(&tensor.name, onnx::FLOAT, tensors.base.shape(&tensor.name), &values);
            }
        }
        Ok(())
    }

    fn branch(&self, worker: &mut Worker, weight: &Weight, packed: &[f32], base: &TensorMap) -> Option<Branch> {
        let filters = weight.filters().filter(|_| weight.projection.is_none())?;
        let change = self.changes.low_rank(weight.name()?, base)?;
        Branch::pack(filters, packed, change, self.engine, &mut worker.pool, &mut worker.scratch)
    }

    fn affects(&self, weight: &Weight) -> bool {
        let projection = weight.projection.iter().map(|projection| &projection.constant);
        let mut constants = projection.chain([&weight.constant]);
        constants.any(|constant| matches!(constant, Constant::Stored(name) if self.changes.affects(name)))
    }

    fn tensors(&self) -> Result<AdaptedTensors> {
        let base = self.component.weights().context("these adapters need the model's own weights beside its packs")?;
        Ok(AdaptedTensors { base, changes: self.changes.clone() })
    }

    /// Calls `work` on each job that is open, on all the threads.
    fn run(&self, jobs: &mut [Job], work: impl Fn(&mut Worker, &Weight) -> Result<Option<Patch>> + Sync) -> Result<()> {
        let new_worker = |_| Ok(Worker { pool: start_pool(1)?, values: Vec::new(), scratch: Vec::new() });
        let mut workers: Vec<Worker> = (0..self.pool.threads()).map(new_worker).collect::<Result<_>>()?;
        let mut open: Vec<&mut Job> = jobs.iter_mut().filter(|job| job.is_open()).collect();
        let progress = self.progress;
        guard::own_code(|| {
            self.pool.with(|pool| {
                pool.for_each(&mut workers, &mut open, |worker, job| {
                    job.patch = progress.check().and_then(|()| work(worker, job.weight));
                });
            })
        })
    }
}

impl Job<'_> {
    fn is_open(&self) -> bool {
        matches!(self.patch, Ok(None))
    }
}

impl Worker {
    /// `conv` is a layer to pack the weight for, in place of the program's.
    fn pack_merged(
        &mut self,
        engine: Engine,
        weight: &Weight,
        conv: Option<Conv>,
        tensors: &AdaptedTensors,
    ) -> Result<Merged> {
        let values = final_values(weight, tensors, &mut self.values)?;
        let form = conv.as_ref().map_or(weight.form.clone(), |conv| Form::Filters(conv.filters.clone()));
        let len = form.packed_len(engine.layout());
        let mut buffer = allocate(len)?;
        let words = &mut buffer[..len];
        match &form {
            Form::Filters(filters) => {
                let count = filters.count();
                ensure!(values.len() == count, "a convolution has {} weights in place of {count}", values.len());
                let factors = filters.packed_factors(engine.layout(), values);
                self.scratch.resize(filters.packing_scratch_len(1), 0.0);
                filters.pack(
                    engine,
                    &mut self.pool,
                    UnpackedWeights { values, factors: &factors },
                    words,
                    &mut self.scratch,
                );
            }
            Form::Channels(counts) => weight::pack_channels(values, counts, words),
            Form::Table(table) => table.pack(values, words),
        }
        Ok(Merged { words: buffer, len, conv })
    }
}

/// Merged weights have left any grid, and its few bits would lose the change. This is their layer with 16 bits instead.
fn off_grid(program: &Program, weight: &Weight) -> Option<Conv> {
    weight.filters()?.compact.filter(|format| format.keeps_grid())?;
    let mut conv = program.steps.iter().find_map(|step| match &step.op {
        Op::Conv(op) if op.weights.words() == weight.words() => Some(op.conv.clone()),
        _ => None,
    })?;
    conv.filters.compact = Some(Compact::rounded(16, conv.filters.kernel));
    Some(conv)
}

fn allocate(words: usize) -> Result<AlignedBuffer> {
    AlignedBuffer::new(words).context("there is no room for the adapted layers; use fewer or smaller adapters")
}
