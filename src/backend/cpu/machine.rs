//! Runs a program's steps on packed weights, one image at a time. Nothing is allocated after `new`.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::arena::{self, Need, Others, Place};
use super::packed::PackedWeights;
use super::program::{Inputs, MapId, Op, Program};
use super::step::{Memory, Workspace};
use crate::backend::{DeviceOptions, LayerCost};
use crate::kernels::{AlignedBuffer, Engine};

/// A larger arena lies in a file: normally, and with little memory.
const MOST_ARENA_BYTES: [usize; 2] = [5 << 28, 3 << 26];
/// With little memory: the words of weights that are read between two releases, and fetched ahead.
const WINDOW: usize = 1 << 19;

pub struct Machine {
    /// The inputs that have changed since their steps last ran.
    pub changed: Inputs,
    /// Whether a damaged weight has stopped an evaluation, whose results then mean nothing.
    pub is_damaged: bool,
    program: Program,
    workspace: Workspace,
    weights: PackedWeights,
    places: Vec<Place>,
    /// The second start of each map that follows from one shared input, and that input.
    spares: Vec<(MapId, usize, Inputs)>,
    arena: AlignedBuffer,
    elapsed: Vec<Duration>,
    /// Whether weights are fetched ahead of the running layer.
    fetches: bool,
}

impl Machine {
    pub fn new(program: Program, engine: Engine, options: &DeviceOptions, weights: PackedWeights) -> Result<Self> {
        let mut last_read = vec![0; program.maps.len()];
        for (index, step) in program.steps.iter().enumerate() {
            step.op.inputs().into_iter().chain([step.output]).for_each(|map| last_read[map] = index);
        }
        for segment in &program.segments {
            segment.exports.iter().for_each(|&(map, _)| last_read[map] = last_read[map].max(segment.steps.end - 1));
        }
        let mut places = arena::sizes(&program, engine);
        let doubled =
            program.steps.iter().enumerate().filter(|(_, step)| !step.varies() && step.depends.is_power_of_two());
        let needs = program.steps.iter().enumerate().chain(doubled.clone()).map(|(index, step)| Need {
            len: places[step.output].len(),
            during: if step.varies() { index..=last_read[step.output] } else { 0..=usize::MAX },
        });
        let (starts, len) = arena::plan(&needs.collect::<Vec<_>>());
        program.steps.iter().zip(&starts).for_each(|(step, &start)| places[step.output].start = start);
        let spares =
            doubled.zip(&starts[program.steps.len()..]).map(|((_, step), &start)| (step.output, start, step.depends));
        Ok(Self {
            changed: Inputs::MAX,
            is_damaged: false,
            spares: spares.collect(),
            arena: if 4 * len > MOST_ARENA_BYTES[usize::from(options.low_memory)] {
                arena::spill(len).or_else(|error| if options.low_memory { Err(error) } else { arena::allocate(len) })?
            } else {
                arena::allocate(len)?
            },
            workspace: Workspace::new(&program, engine, options.thread_count(), 0)?,
            fetches: options.low_memory,
            elapsed: vec![Duration::ZERO; program.steps.len()],
            program,
            weights,
            places,
        })
    }

    /// What takes an arena that lies in a file out of this process's memory.
    pub fn releaser(&self) -> Option<impl Fn() + Send + use<>> {
        self.arena.releaser()
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Exchanges what follows from one shared input with what followed from its value before.
    /// Guidance alternates between two prompts, whose keys and values are so computed once.
    pub fn alternate(&mut self, input: usize, recomputes: bool) {
        for (map, spare, _) in self.spares.iter_mut().filter(|(.., depends)| *depends == 1 << input) {
            std::mem::swap(&mut self.places[*map].start, spare);
        }
        self.changed |= Inputs::from(recomputes) << input;
    }

    /// Runs one segment. `imports` are the row-major values that tract passes to it.
    pub fn run(&mut self, segment: usize, imports: &[&[f32]]) {
        for index in self.program.segments[segment].steps.clone() {
            let step = &self.program.steps[index];
            if step.depends.is_power_of_two() && step.depends & self.changed == 0 {
                continue;
            }
            let (start, weights) = (Instant::now(), self.weights.words());
            let words = step.op.bulk().map_or(0..0, |weight| weight.words());
            let given = if let Op::Import(input) = step.op { imports[input] } else { &weights[words.clone()] };
            if self.weights.releases && words.start / WINDOW != words.end / WINDOW {
                let ahead = usize::from(self.fetches) * words.len().max(2 * WINDOW);
                self.weights.move_on(words.end..weights.len().min(words.end + ahead));
            }
            let (mut out, others) = arena::split(&mut self.arena, &[self.places[step.output].image(0)]);
            let memory =
                Memory { maps: &self.program.maps, places: &self.places, others: Others(&others), image: 0, weights };
            self.workspace.run(step, memory, given, out[0]);
            self.elapsed[index] += start.elapsed();
            // Afterwards, while they are still in the cache. Wrong weights can only make wrong numbers.
            if !self.weights.is_checked() {
                let end = step.op.weights().iter().map(|weight| weight.words().end).max().unwrap_or(0);
                self.is_damaged = self.is_damaged || !self.weights.check(end, &mut self.workspace.pool);
                if self.is_damaged {
                    return;
                }
            }
        }
    }

    /// Copies a map out in the row-major order of its ONNX value.
    pub fn export(&self, map: MapId, to: &mut [f32]) {
        self.program.maps[map].order.load(&self.arena[self.places[map].image(0)], to);
    }

    /// The total time of each step since the last call.
    pub fn take_costs(&mut self) -> Vec<LayerCost> {
        let costs = self.program.steps.iter().zip(&mut self.elapsed).map(|(step, elapsed)| {
            let ((kind, operations), milliseconds) = (step.op.describe(), 1e3 * std::mem::take(elapsed).as_secs_f64());
            LayerCost { name: step.name.clone(), kind, operations, milliseconds }
        });
        costs.collect()
    }
}
