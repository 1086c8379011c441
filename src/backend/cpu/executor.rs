//! Runs a program's steps on packed weights, one image at a time. Once the weights are checked, the only step that
//! allocates is an attention whose scores turn out too large for 16 bits.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::arena::{self, LiveRange, Place, Readable};
use super::operand::MapId;
use super::operator::forward::{Memory, Operands, Workspace};
use super::ops::Op;
use super::overlay::Overlay;
use super::packed::PackedWeights;
use super::program::Program;
use super::step::Dependence;
use crate::backend::network::LayerCost;
use crate::backend::threads::SharedPool;
use crate::bundle::Values;
use crate::kernels::{AlignedBuffer, Engine, Pool};

/// A larger arena lies in a file if it can: 1.3 GB.
const MOST_ARENA_BYTES: usize = 5 << 28;
/// With little memory, a larger arena must lie in a file: 200 MB.
const MOST_ARENA_BYTES_WITH_LOW_MEMORY: usize = 3 << 26;
/// The words of weights that are read between two releases, where they are released.
const RELEASE_WINDOW: usize = 1 << 19;

pub struct Executor {
    /// Whether a damaged weight has stopped an evaluation, whose results then mean nothing.
    pub is_damaged: bool,
    /// The steps before this one that depend on the image are left out, and keep their last results. It is 0 or the
    /// `reusable_steps` that the executor was made with.
    pub reused_steps: usize,
    pub program: Program,
    pub weights: PackedWeights,
    overlay: Overlay,
    pool: SharedPool,
    workspace: Workspace,
    arena: AlignedBuffer,
    places: Vec<Place>,
    spares: Vec<Spare>,
    /// The shared inputs whose steps must run again, by their index in the signature.
    changed_inputs: Vec<usize>,
    /// The time of each step since it was last asked for.
    elapsed: Vec<Duration>,
    low_memory: bool,
}

/// A second place for a map that depends on one shared input alone. It holds the map for that input's previous value.
struct Spare {
    map: MapId,
    input: usize,
    start: usize,
}

pub fn lock(executor: &Mutex<Executor>) -> MutexGuard<'_, Executor> {
    // A failed evaluation leaves nothing that the next one relies on.
    executor.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Executor {
    pub fn new(
        program: Program,
        weights: PackedWeights,
        engine: Engine,
        pool: &SharedPool,
        low_memory: bool,
        reusable_steps: usize,
    ) -> Result<Self> {
        let mut places = program.map_sizes(engine);
        let mut spares = Vec::new();
        for step in &program.steps {
            if let Dependence::Shared(input) = step.dependence {
                spares.push(Spare { map: step.output, input, start: 0 });
            }
        }
        let mut ranges = live_ranges(&program, &places, reusable_steps);
        ranges.extend(spares.iter().map(|spare| LiveRange { len: places[spare.map].len(), steps: 0..=usize::MAX }));
        let plan = arena::plan(&ranges);
        let (step_starts, spare_starts) = plan.starts.split_at(program.steps.len());
        program.steps.iter().zip(step_starts).for_each(|(step, &start)| places[step.output].start = start);
        spares.iter_mut().zip(spare_starts).for_each(|(spare, &start)| spare.start = start);

        Ok(Self {
            is_damaged: false,
            reused_steps: 0,
            overlay: Overlay::default(),
            arena: allocate_arena(plan.len, low_memory)?,
            workspace: program.workspace(engine, pool.threads(), 0)?,
            elapsed: vec![Duration::ZERO; program.steps.len()],
            changed_inputs: Vec::new(),
            pool: pool.clone(),
            program,
            weights,
            places,
            spares,
            low_memory,
        })
    }

    /// The steps whose results are kept must then run again.
    pub fn set_overlay(&mut self, overlay: Overlay) -> Result<()> {
        let engine = self.workspace.engine;
        for step in &self.program.steps {
            let Op::Conv(op) = &step.op else { continue };
            let conv = overlay.conv(&op.weights, &op.conv);
            let scratch_len = conv.scratch_len_with(overlay.branch(&op.weights), engine, self.pool.threads());
            if scratch_len > self.workspace.scratch.len() {
                self.workspace.scratch = arena::allocate(scratch_len)?;
            }
        }
        self.overlay = overlay;
        Ok(())
    }

    /// What takes an arena that lies in a file out of this process's memory.
    pub fn releaser(&self) -> Option<impl Fn() + Send + use<>> {
        self.arena.releaser()
    }

    /// Exchanges the maps that follow from a shared input with those that followed from its previous value.
    pub fn swap_with_previous(&mut self, input: usize) {
        for spare in self.spares.iter_mut().filter(|spare| spare.input == input) {
            std::mem::swap(&mut self.places[spare.map].start, &mut spare.start);
        }
    }

    /// Has the steps that depend on this shared input run again, until [`Self::forget_changes`].
    pub fn mark_changed(&mut self, input: usize) {
        self.changed_inputs.push(input);
    }

    pub fn forget_changes(&mut self) {
        self.changed_inputs.clear();
    }

    /// `imports` are the row-major values that tract passes to the segment.
    pub fn run_segment(&mut self, segment: usize, imports: &[Values]) -> Result<()> {
        self.pool.clone().with(|pool| {
            for index in self.program.segments[segment].steps.clone() {
                if self.is_damaged {
                    return;
                }
                let is_current = match self.program.steps[index].dependence {
                    Dependence::Shared(input) => !self.changed_inputs.contains(&input),
                    Dependence::Image => index < self.reused_steps,
                    _ => false,
                };
                if !is_current {
                    self.run_step(index, imports, pool);
                    self.check_weights(index, pool);
                }
            }
        })
    }

    fn run_step(&mut self, index: usize, imports: &[Values], pool: &mut Pool) {
        let start = Instant::now();
        let step = &self.program.steps[index];
        self.release_weights_before(&step.op.bulk_weight().map_or(0..0, |weight| weight.words()));
        let weights = self.weights.words();
        let overlay = &self.overlay;
        let bulk_weight = step.op.bulk_weight().map_or(&[][..], |weight| overlay.words(weight, weights));
        let (mut writable, pieces) = arena::split(&mut self.arena, &[self.places[step.output].image(0)]);
        let memory = Memory {
            maps: &self.program.maps,
            places: &self.places,
            arena: Readable(&pieces),
            image: 0,
            weights,
            overlay,
        };
        step.run(&mut self.workspace, pool, Operands { memory, bulk_weight, imports }, writable[0]);
        self.elapsed[index] += start.elapsed();
    }

    /// Releases the weights behind the running layer, whose own are `words`. With little memory the system will have
    /// dropped the next layers' weights from its cache, so those are fetched from the disk meanwhile.
    fn release_weights_before(&self, words: &Range<usize>) {
        if words.start / RELEASE_WINDOW != words.end / RELEASE_WINDOW {
            let ahead = if self.low_memory { words.len().max(2 * RELEASE_WINDOW) } else { 0 };
            self.weights.release_and_prefetch(words.end..words.end + ahead);
        }
    }

    /// The first evaluation checks each step's weights just after it has run, while they are still in the cache. That
    /// is soon enough, because wrong weights can only make wrong numbers.
    fn check_weights(&mut self, index: usize, pool: &mut Pool) {
        if !self.weights.is_checked() {
            let weights = self.program.steps[index].op.weights();
            let end = weights.iter().map(|weight| weight.words().end).max().unwrap_or(0);
            self.is_damaged = !self.weights.check(end, pool);
        }
    }

    /// Copies a map out in the row-major order of its ONNX value.
    pub fn export(&self, map: MapId, to: &mut [f32]) {
        self.program.maps[map].order.load(&self.arena[self.places[map].image(0)], to);
    }

    /// The total time of each step since the last call.
    pub fn take_costs(&mut self) -> Vec<LayerCost> {
        let costs = self.program.steps.iter().zip(&mut self.elapsed).map(|(step, elapsed)| LayerCost {
            name: step.name.clone(),
            kind: step.op.describe(),
            operations: step.op.operations(),
            milliseconds: 1e3 * std::mem::take(elapsed).as_secs_f64(),
        });
        costs.collect()
    }
}

/// The live range of each step's output. One that does not depend on the image outlasts the evaluation, and so does
/// one that the reusable steps hand on.
fn live_ranges(program: &Program, sizes: &[Place], reusable_steps: usize) -> Vec<LiveRange> {
    let mut last_use = vec![0; program.maps.len()];
    for (index, step) in program.steps.iter().enumerate() {
        step.op.inputs().into_iter().chain([step.output]).for_each(|map| last_use[map] = index);
    }
    for segment in &program.segments {
        for export in &segment.exports {
            last_use[export.map] = last_use[export.map].max(segment.steps.end - 1);
        }
    }
    for step in &program.steps[..reusable_steps] {
        let mut exports = program.segments.iter().flat_map(|segment| &segment.exports);
        if last_use[step.output] >= reusable_steps || exports.any(|export| export.map == step.output) {
            last_use[step.output] = usize::MAX;
        }
    }
    let ranges = program.steps.iter().enumerate().map(|(index, step)| LiveRange {
        len: sizes[step.output].len(),
        steps: if step.depends_on_image() { index..=last_use[step.output] } else { 0..=usize::MAX },
    });
    ranges.collect()
}

fn allocate_arena(len: usize, low_memory: bool) -> Result<AlignedBuffer> {
    let bytes = len * size_of::<f32>();
    if low_memory && bytes > MOST_ARENA_BYTES_WITH_LOW_MEMORY {
        arena::allocate_in_file(len)
    } else if bytes > MOST_ARENA_BYTES {
        arena::allocate_in_file(len).or_else(|_| arena::allocate(len))
    } else {
        arena::allocate(len)
    }
}
