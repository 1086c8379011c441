//! Computes one step for one image, on the kernels.

use anyhow::{Context, Result};
use tract_onnx::prelude::TVec;

use super::arena::{self, Others, Place};
use super::operand::Operand;
use super::program::{ByChannel, MapId, Op, Program, Reading, Step};
use crate::kernels::gradient::Target;
use crate::kernels::{self, AlignedBuffer, Engine, Input, Output, Pool, Source, padded};

/// The threads and the scratch memory that steps run with.
pub struct Workspace {
    pub engine: Engine,
    pub pool: Pool,
    pub scratch: AlignedBuffer,
    /// A step's scale, shift and bias for each channel.
    vectors: [AlignedBuffer; 3],
}

impl Workspace {
    /// With at least `least_scratch` floats of scratch.
    pub fn new(program: &Program, engine: Engine, threads: usize, least_scratch: usize) -> Result<Self> {
        let channels = |map: &MapId| padded(program.maps[*map].order.channels());
        let (mut scratch_len, mut depth) = (least_scratch, 0);
        for step in &program.steps {
            scratch_len = scratch_len.max(match &step.op {
                Op::Conv(op) => op.conv.scratch_len(engine, threads),
                Op::Attention { attention, .. } => attention.scratch_len(engine, threads),
                _ => 0,
            });
            depth = depth.max(2 * channels(&step.output)).max(step.op.inputs().iter().map(channels).sum());
        }
        Ok(Self {
            engine,
            pool: Pool::new(threads).context("cannot start the threads; lower --threads")?,
            scratch: arena::allocate(scratch_len)?,
            vectors: [arena::allocate(depth)?, arena::allocate(depth)?, arena::allocate(depth)?],
        })
    }

    /// Writes the step's values and statistics to `out`. `given` is a convolution's packed filters,
    /// a table, or the row-major values of an import.
    pub fn run(&mut self, step: &Step, memory: Memory, given: &[f32], out: &mut [f32]) {
        let Self { engine, pool, scratch, vectors: [scale, shift, bias] } = self;
        let (engine, order) = (*engine, &memory.maps[step.output].order);
        let (values, moments) = out.split_at_mut(memory.places[step.output].values_len);
        match &step.op {
            Op::Conv(op) => {
                let bias = &mut bias[..padded(op.conv.filters.outputs)];
                bias.fill(0.0);
                op.biases.iter().for_each(|values| combine(bias, memory.by_channel(values), |sum, value| sum + value));
                let residual = op.residual.map(|map| memory.values(map));
                let (output, sources) =
                    (Output { values, moments, bias, residual, gain: op.gain }, memory.sources(&op.reading));
                // A convolution gathers its own statistics.
                return op.conv.run(
                    engine,
                    pool,
                    &memory.input(&op.reading, &sources, scale, shift),
                    given,
                    output,
                    scratch,
                );
            }
            Op::Resample { reading, average } => {
                let sources = memory.sources(reading);
                kernels::resample(engine, pool, &memory.input(reading, &sources, scale, shift), *average, values);
            }
            Op::Attention { attention, inputs } => {
                attention.run(engine, pool, inputs.map(|map| memory.values(map)), values, scratch)
            }
            Op::Pointwise { pointwise, inputs } => {
                pointwise.run(
                    (engine, pool),
                    &inputs.iter().map(|&map| memory.values(map)).collect::<TVec<_>>(),
                    values,
                );
            }
            Op::LayerNorm { input, epsilon } => {
                let target = Target { values, accumulate: false };
                kernels::layer_norm((engine, pool), (memory.values(*input), order.channels()), *epsilon, None, target);
            }
            Op::Lookup { input, .. } => {
                let (channels, rows) = (order.channels(), memory.values(*input).iter().step_by(padded(1)));
                for (to, &row) in values.chunks_exact_mut(padded(channels)).zip(rows) {
                    to.fill(0.0);
                    // A row that does not exist becomes an error at the network's output.
                    match given.chunks_exact(channels).nth(row as usize).filter(|_| row >= 0.0) {
                        Some(row) => to[..channels].copy_from_slice(row),
                        None => to[0] = f32::NAN,
                    }
                }
            }
            Op::Import(_) => order.store(given, values),
        }
        if !moments.is_empty() {
            kernels::measure(engine, pool, values, order.channels(), moments);
        }
    }
}

pub fn combine(into: &mut [f32], values: &[f32], operation: impl Fn(f32, f32) -> f32) {
    into.iter_mut().zip(values).for_each(|(into, &value)| *into = operation(*into, value));
}

/// Everything that a step may read for one image.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub maps: &'a [Operand],
    pub places: &'a [Place],
    pub others: Others<'a>,
    pub image: usize,
    /// What the weights' `words` index.
    pub weights: &'a [f32],
}

impl<'a> Memory<'a> {
    fn source(self, map: MapId) -> Source<'a> {
        let place = self.places[map];
        let (values, moments) = self.others.get(place.image(self.image)).split_at(place.values_len);
        Source { values, channels: place.channels, moments }
    }

    pub fn values(self, map: MapId) -> &'a [f32] {
        self.source(map).values
    }

    pub fn by_channel(self, values: &ByChannel) -> &'a [f32] {
        match values {
            ByChannel::Weight(weight) => &self.weights[weight.words()],
            ByChannel::Map(map) => self.values(*map),
        }
    }

    pub fn sources(self, reading: &Reading) -> TVec<Source<'a>> {
        reading.sources.iter().map(|&map| self.source(map)).collect()
    }

    /// Sets `scale` and `shift` to the reading's norm, or to nothing if it has none.
    pub fn normalise(reading: &Reading, sources: &[Source], scale: &mut [f32], shift: &mut [f32]) {
        scale.fill(1.0);
        shift.fill(0.0);
        if let Some(norm) = reading.norm {
            kernels::group_norm_affine(sources, norm.groups, norm.epsilon, scale, shift);
        }
    }

    /// Folds the reading's first `count` affine maps into `scale` and `shift`.
    pub fn fold_affine(self, reading: &Reading, count: usize, scale: &mut [f32], shift: &mut [f32]) {
        for affine in &reading.affine[..count] {
            let values = self.by_channel(&affine.values);
            if affine.scales {
                combine(scale, values, |scale, value| scale * value);
                combine(shift, values, |shift, value| shift * value);
            } else {
                combine(shift, values, |shift, value| shift + value);
            }
        }
    }

    fn input<'b>(
        self,
        reading: &Reading,
        sources: &'b [Source<'b>],
        scale: &'b mut [f32],
        shift: &'b mut [f32],
    ) -> Input<'b> {
        let depth = sources.iter().map(|source| padded(source.channels)).sum();
        let (scale, shift) = (&mut scale[..depth], &mut shift[..depth]);
        Self::normalise(reading, sources, scale, shift);
        self.fold_affine(reading, reading.affine.len(), scale, shift);
        reading.input(sources, scale, shift)
    }
}
