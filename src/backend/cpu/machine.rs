//! Runs a program's steps on the kernels. Nothing is allocated after `new`.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tract_onnx::prelude::TVec;

use super::arena::{self, Others, Place};
use super::operand::Operand;
use super::pack::PackedWeights;
use super::program::{ByChannel, MapId, Op, Program, Reading, Step};
use crate::backend::LayerCost;
use crate::kernels::{self, Algorithm, AlignedBuffer, Engine, Input, Output, Pool, Source, padded};

pub struct Machine {
    /// Whether the steps that depend only on the timestep still hold their results.
    pub same_timestep: bool,
    program: Program,
    engine: Engine,
    pool: Pool,
    weights: PackedWeights,
    places: Vec<Place>,
    arena: AlignedBuffer,
    scratch: AlignedBuffer,
    /// A step's scale, shift and bias for each channel.
    vectors: [AlignedBuffer; 3],
    elapsed: Vec<Duration>,
}

impl Machine {
    pub fn new(program: Program, engine: Engine, pool: Pool, weights: PackedWeights) -> Result<Self> {
        let places = arena::plan(&program, engine);
        let channels = |map: &MapId| padded(program.maps[*map].order.channels());
        let (mut scratch_len, mut depth) = (0, 0);
        for step in &program.steps {
            scratch_len = scratch_len.max(match &step.op {
                Op::Conv(op) => op.conv.scratch_len(engine, pool.threads()),
                Op::Attention { attention, .. } => attention.scratch_len(engine, pool.threads()),
                Op::Import(_) | Op::Resample { .. } => 0,
            });
            depth = depth.max(channels(&step.output)).max(step.op.inputs().iter().map(channels).sum());
        }
        let allocate = |len: usize| {
            AlignedBuffer::new(len).with_context(|| {
                format!("there is no room for {} MB of feature maps; lower --width and --height", len / 250_000)
            })
        };
        Ok(Self {
            same_timestep: false,
            arena: allocate(places.iter().map(|place| place.moments.end).max().unwrap_or(0))?,
            scratch: allocate(scratch_len)?,
            vectors: [allocate(depth)?, allocate(depth)?, allocate(depth)?],
            elapsed: vec![Duration::ZERO; program.steps.len()],
            program,
            engine,
            pool,
            weights,
            places,
        })
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Runs one segment. `imports` are the row-major values that tract passes to it.
    pub fn run(&mut self, segment: usize, imports: &[&[f32]]) {
        for index in self.program.segments[segment].steps.clone() {
            if self.program.steps[index].varies || !self.same_timestep {
                let start = Instant::now();
                self.step(index, imports);
                self.elapsed[index] += start.elapsed();
            }
        }
    }

    /// Copies a map out in the row-major order of its ONNX value.
    pub fn export(&self, map: MapId, to: &mut [f32]) {
        let values = &self.arena[self.places[map].values.clone()];
        self.program.maps[map].order.for_each(|index, place| to[index] = values[place]);
    }

    fn step(&mut self, index: usize, imports: &[&[f32]]) {
        let (step, engine, pool) = (&self.program.steps[index], self.engine, &mut self.pool);
        let (values, moments, others) = arena::split(&mut self.arena, &self.places[step.output]);
        let memory = Memory { maps: &self.program.maps, places: &self.places, others, weights: self.weights.words() };
        let [scale, shift, bias] = &mut self.vectors;
        let order = &self.program.maps[step.output].order;
        match &step.op {
            Op::Conv(op) => {
                let bias = &mut bias[..padded(order.channels())];
                bias.fill(0.0);
                op.biases.iter().for_each(|values| combine(bias, memory.by_channel(values), |sum, value| sum + value));
                let output = Output {
                    values,
                    moments,
                    bias,
                    residual: op.residual.map(|map| memory.values(map)),
                    gain: op.gain,
                };
                let weights = &memory.weights[op.weights.words.clone()];
                // A convolution gathers its own statistics.
                return memory.read(&op.reading, scale, shift, |input| {
                    op.conv.run(engine, pool, input, weights, output, &mut self.scratch)
                });
            }
            Op::Resample { reading, average } => {
                memory.read(reading, scale, shift, |input| kernels::resample(engine, pool, input, *average, values))
            }
            Op::Attention { attention, inputs } => {
                attention.run(engine, pool, inputs.map(|map| memory.values(map)), values, &mut self.scratch)
            }
            Op::Import(input) => {
                values.fill(0.0);
                order.for_each(|index, place| values[place] = imports[*input][index]);
            }
        }
        if !moments.is_empty() {
            kernels::measure(engine, pool, values, order.channels(), moments);
        }
    }

    /// The total time of each step since the last call.
    pub fn take_costs(&mut self) -> Vec<LayerCost> {
        let costs = self.program.steps.iter().zip(&mut self.elapsed).map(|(step, elapsed)| {
            let (kind, operations) = describe(step);
            LayerCost {
                name: step.name.clone(),
                kind,
                operations,
                milliseconds: 1e3 * std::mem::take(elapsed).as_secs_f64(),
            }
        });
        costs.collect()
    }
}

fn describe(step: &Step) -> (String, usize) {
    match &step.op {
        Op::Import(_) => ("copy from tract".into(), 0),
        Op::Resample { .. } => ("resample".into(), 0),
        Op::Attention { attention, .. } => (
            format!("attention {}x{} on {} tokens", attention.heads, attention.head_size, attention.queries),
            attention.operations(),
        ),
        Op::Conv(op) => {
            let (filters, [height, width]) = (&op.conv.filters, op.conv.size);
            let method = match filters.algorithm {
                Algorithm::Direct => format!("direct {}x{}", filters.kernel[0], filters.kernel[1]),
                Algorithm::Winograd2 => "winograd F(2)".into(),
                Algorithm::Winograd4 => "winograd F(4)".into(),
            };
            let inputs: usize = filters.inputs.iter().sum();
            (format!("{method} {inputs}>{} at {height}x{width}", filters.outputs), op.conv.operations())
        }
    }
}

fn combine(into: &mut [f32], values: &[f32], operation: impl Fn(f32, f32) -> f32) {
    into.iter_mut().zip(values).for_each(|(into, &value)| *into = operation(*into, value));
}

/// Everything that a step may read.
#[derive(Clone, Copy)]
struct Memory<'a> {
    maps: &'a [Operand],
    places: &'a [Place],
    others: Others<'a>,
    weights: &'a [f32],
}

impl<'a> Memory<'a> {
    fn values(self, map: MapId) -> &'a [f32] {
        self.others.get(&self.places[map].values)
    }

    fn by_channel(self, values: &ByChannel) -> &'a [f32] {
        match values {
            ByChannel::Weight(weight) => &self.weights[weight.words.clone()],
            ByChannel::Map(map) => self.values(*map),
        }
    }

    /// Folds a reading's norm and affine maps into `scale` and `shift`, and passes on its input.
    fn read(self, reading: &Reading, scale: &mut [f32], shift: &mut [f32], kernel: impl FnOnce(&Input)) {
        let source = |&map: &MapId| Source {
            values: self.values(map),
            channels: self.maps[map].order.channels(),
            moments: self.others.get(&self.places[map].moments),
        };
        let sources: TVec<Source> = reading.sources.iter().map(source).collect();
        let depth = sources.iter().map(|source| padded(source.channels)).sum();
        let (scale, shift) = (&mut scale[..depth], &mut shift[..depth]);
        scale.fill(1.0);
        shift.fill(0.0);
        if let Some(norm) = reading.norm {
            kernels::group_norm_affine(&sources, norm.groups, norm.epsilon, scale, shift);
        }
        for affine in &reading.affine {
            let values = self.by_channel(&affine.values);
            if affine.scales {
                combine(scale, values, |scale, value| scale * value);
                combine(shift, values, |shift, value| shift * value);
            } else {
                combine(shift, values, |shift, value| shift + value);
            }
        }
        kernel(&Input {
            sources: &sources,
            size: reading.size,
            upsample: reading.upsample,
            scale,
            shift,
            silu: reading.silu,
        });
    }
}
