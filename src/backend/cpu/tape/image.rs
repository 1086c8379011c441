//! One image's part of a backward step.

use tract_onnx::prelude::TVec;

use super::super::program::{MapId, Op, Reading, Step};
use super::super::step::{Memory, Workspace, combine};
use super::crew::Worker;
use crate::kernels::gradient::{self, InputGradient, NormGradient, Target};
use crate::kernels::{self, Conv, Input, Output, Source, padded};

pub struct Image<'a> {
    pub memory: Memory<'a>,
    /// The gradient of the step's output.
    pub gradient: &'a [f32],
    /// The gradients of its inputs, each once.
    pub targets: Vec<(MapId, Target<'a>)>,
    /// The scale and shift of its reading's norm, and of all of the reading.
    normal: [Vec<f32>; 2],
    whole: [Vec<f32>; 2],
    /// The gradient of each of the reading's affine maps, once that is known.
    pub affine: Vec<Vec<f32>>,
}

fn target<'a>(targets: &'a mut [(MapId, Target)], map: MapId) -> Option<Target<'a>> {
    let (_, Target { values, accumulate }) = targets.iter_mut().find(|(other, _)| *other == map)?;
    Some(Target { values, accumulate: std::mem::replace(accumulate, true) })
}

impl<'a> Image<'a> {
    pub fn new(memory: Memory<'a>, gradient: &'a [f32], targets: Vec<(MapId, Target<'a>)>) -> Self {
        Self { memory, gradient, targets, normal: Default::default(), whole: Default::default(), affine: Vec::new() }
    }

    /// Computes the reading's scales and shifts again.
    pub fn prepare(&mut self, reading: &Reading) {
        let sources = self.memory.sources(reading);
        let depth = sources.iter().map(|source| padded(source.channels)).sum();
        let (mut scale, mut shift) = (vec![0.0; depth], vec![0.0; depth]);
        Memory::normalise(reading, &sources, &mut scale, &mut shift);
        self.normal = [scale.clone(), shift.clone()];
        self.memory.fold_affine(reading, reading.affine.len(), &mut scale, &mut shift);
        self.whole = [scale, shift];
    }

    pub fn input<'b>(&'b self, reading: &Reading, sources: &'b [Source<'b>]) -> Input<'b> {
        reading.input(sources, &self.whole[0], &self.whole[1])
    }

    /// Writes the targets. `packed` holds the filters of a convolution's adjoint.
    pub fn run(&mut self, step: &Step, worker: &mut Worker, packed: &[f32], neutral: &[Vec<f32>; 2]) {
        let Worker { workspace: Workspace { engine, pool, scratch, .. }, buffers: [of_input, spread] } = worker;
        let (engine, memory) = (*engine, self.memory);
        match &step.op {
            Op::Conv(op) => {
                let Some(adjoint) = op.conv.adjoint(op.reading.size) else { return };
                let values = spread_gradient(&op.conv, self.gradient, spread);
                let sources = [Source { values, channels: op.conv.filters.outputs, moments: &[] }];
                let (depth, stride) = (adjoint.filters.depth(), padded(adjoint.filters.outputs));
                let (scale, shift) = (&neutral[0][..depth], &neutral[1][..depth]);
                let input = Input {
                    sources: &sources,
                    size: op.conv.spread_size(),
                    upsample: false,
                    scale,
                    shift,
                    silu: false,
                };
                let values = &mut of_input[..adjoint.size[0] * adjoint.size[1] * stride];
                let output =
                    Output { values, moments: &mut [], bias: &neutral[1][..stride], residual: None, gain: 1.0 };
                adjoint.run(
                    engine,
                    pool,
                    &input,
                    &packed[..adjoint.filters.packed_len(engine.layout())],
                    output,
                    scratch,
                );
                self.through_reading(&op.reading, false, worker);
            }
            Op::Resample { reading, average } => {
                of_input[..self.gradient.len()].copy_from_slice(self.gradient);
                self.through_reading(reading, *average, worker);
            }
            Op::Attention { attention, inputs } => {
                let [query, key, value] = inputs.map(|map| memory.values(map));
                let (of_query, rest) = of_input.split_at_mut(query.len());
                let (of_key, rest) = rest.split_at_mut(key.len());
                let mut results = [of_query, of_key, &mut rest[..value.len()]];
                let read = [query, key, value, memory.values(step.output), self.gradient];
                attention.gradients((engine, pool), read, results.each_mut().map(|result| &mut **result), scratch);
                for (&map, result) in inputs.iter().zip(results) {
                    let result = (result, attention.heads * attention.head_size);
                    gradient::output_gradient((engine, pool), result, 1.0, target(&mut self.targets, map), scratch);
                }
            }
            Op::Pointwise { pointwise, inputs } => {
                let read: TVec<_> = inputs.iter().map(|&map| memory.values(map)).collect();
                for (part, &map) in inputs.iter().enumerate() {
                    let Some(Target { values, accumulate }) = target(&mut self.targets, map) else { continue };
                    if !accumulate {
                        values.fill(0.0);
                    }
                    pointwise.add_gradient((engine, pool), &read, (part, self.gradient), values);
                }
            }
            Op::LayerNorm { input, epsilon } => {
                let values = (memory.values(*input), memory.maps[*input].order.channels());
                if let Some(target) = target(&mut self.targets, *input) {
                    kernels::layer_norm((engine, pool), values, *epsilon, Some(self.gradient), target);
                }
            }
            Op::Import(_) | Op::Lookup { .. } => {}
        }
    }

    /// Goes on from the input's gradient, which is in the worker's first buffer.
    fn through_reading(&mut self, reading: &Reading, average: bool, worker: &mut Worker) {
        let (Workspace { engine, pool, scratch, .. }, sources) = (&mut worker.workspace, self.memory.sources(reading));
        let (input, normal) =
            (reading.input(&sources, &self.whole[0], &self.whole[1]), self.normal.each_ref().map(Vec::as_slice));
        let before_silu = InputGradient::new((*engine, pool), &input, (&worker.buffers[0], average), normal, scratch);
        let (mut slope, mut offset) = (vec![0.0; normal[0].len()], vec![0.0; normal[0].len()]);
        let mut norm = NormGradient { slope: &mut slope, offset: &mut offset };
        if let Some(groups) = reading.norm.map(|norm| norm.groups) {
            before_silu.through_norm(groups, normal, &mut norm);
        }
        for (index, &map) in reading.sources.iter().enumerate() {
            if let Some(target) = target(&mut self.targets, map) {
                before_silu.source((*engine, pool), index, &norm, target);
            }
        }
        self.affine = affine_gradients(reading, self.memory, &sources, before_silu.sums);
    }
}

fn spread_gradient<'a>(conv: &Conv, gradient: &'a [f32], buffer: &'a mut [f32]) -> &'a [f32] {
    if conv.stride == [1, 1] {
        return gradient;
    }
    let spread = &mut buffer[..conv.spread_size().iter().product::<usize>() * padded(conv.filters.outputs)];
    gradient::spread_pixels(conv, gradient, spread);
    spread
}

/// The gradient of each affine map's values, from those of the shift and the scale that they fold to.
fn affine_gradients(reading: &Reading, memory: Memory, sources: &[Source], sums: [&[f32]; 2]) -> Vec<Vec<f32>> {
    let is_real =
        sources.iter().flat_map(|source| (0..padded(source.channels)).map(|channel| channel < source.channels));
    let masked =
        |sums: &[f32]| sums.iter().zip(is_real.clone()).map(|(&sum, real)| if real { sum } else { 0.0 }).collect();
    let [mut of_shift, mut of_scale]: [Vec<f32>; 2] = sums.map(masked);
    let terms = reading.affine.iter().enumerate().rev().map(|(index, affine)| {
        if !affine.scales {
            return of_shift.clone();
        }
        let (mut scale, mut shift) = (vec![1.0; of_scale.len()], vec![0.0; of_scale.len()]);
        memory.fold_affine(reading, index, &mut scale, &mut shift);
        let gradient = (0..scale.len()).map(|at| of_scale[at] * scale[at] + of_shift[at] * shift[at]).collect();
        for folded in [&mut of_scale, &mut of_shift] {
            combine(folded, memory.by_channel(&affine.values), |gradient, value| gradient * value);
        }
        gradient
    });
    let mut gradients: Vec<Vec<f32>> = terms.collect();
    gradients.reverse();
    gradients
}
