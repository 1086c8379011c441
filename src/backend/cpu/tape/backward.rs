//! One step of the backward pass, for all the images of a pass.

use std::ops::Range;

use tract_onnx::prelude::TVec;

use super::super::arena::{self, Others, Place};
use super::super::program::{ByChannel, ConvOp, Form, MapId, Op, Reading, Step, Weight};
use super::super::step::{Memory, combine};
use super::{Parameters, Tape, pack};
use crate::kernels::gradient::{self, InputGradient, NormGradient, Target};
use crate::kernels::{self, Conv, Input, Output, Source, padded};

/// The gradient of one of a step's vectors, for one image.
type VectorGradient<'a> = (&'a ByChannel, usize, Vec<f32>);

/// The gradients of a step's inputs, each once.
struct Targets<'a> {
    maps: &'a [MapId],
    slices: TVec<&'a mut [f32]>,
    places: &'a [Place],
    /// For each map and image, whether its gradient has been written.
    written: &'a mut [Vec<bool>],
}

impl Targets<'_> {
    fn get(&mut self, map: MapId, image: usize) -> Option<Target<'_>> {
        let (slice, len) = (self.maps.iter().position(|&other| other == map)?, self.places[map].values_len);
        let accumulate = std::mem::replace(&mut self.written[map][image], true);
        Some(Target { values: &mut self.slices[slice][image * len..][..len], accumulate })
    }

    /// A gradient to add to.
    fn cleared(&mut self, map: MapId, image: usize) -> Option<&mut [f32]> {
        let Target { values, accumulate } = self.get(map, image)?;
        if !accumulate {
            values.fill(0.0);
        }
        Some(values)
    }
}

impl Tape {
    fn gradient_range(&self, map: MapId) -> Range<usize> {
        self.schedule.gradients[map].start..self.schedule.gradients[map].image(self.count - 1).end
    }

    fn is_trained(&self, values: &ByChannel) -> bool {
        match values {
            ByChannel::Weight(weight) => weight.name().is_some_and(|name| self.trained.contains_key(name)),
            ByChannel::Map(map) => self.flows[*map],
        }
    }

    pub(super) fn step_backward(&mut self, step: &Step, parameters: &mut dyn Parameters) {
        let mut vectors = Vec::new();
        if let Op::Conv(op) = &step.op {
            self.through_epilogue(op, step.output, &mut vectors);
        }
        self.through_operator(step, parameters, &mut vectors);
        for (values, image, gradient) in vectors {
            match values {
                ByChannel::Map(map) => {
                    let target = &mut self.arena[self.schedule.gradients[*map].image(image)];
                    let accumulate = std::mem::replace(&mut self.written[*map][image], true);
                    combine(target, &gradient, |sum, value| if accumulate { sum + value } else { value });
                }
                ByChannel::Weight(weight) => self.add_vector_gradient(weight, &gradient),
            }
        }
    }

    /// Where a trained tensor's gradient lies, and whether something has been written there.
    fn tensor_target(&mut self, weight: &Weight) -> Option<(Range<usize>, bool)> {
        let (name, &len) = self.trained.get_key_value(weight.name()?)?;
        let start = self.schedule.tensor_gradients[name];
        Some((start..start + len, self.keeps && !self.summed.insert(start)))
    }

    fn add_vector_gradient(&mut self, weight: &Weight, gradient: &[f32]) {
        let (Some((range, accumulate)), Form::Channels(counts)) = (self.tensor_target(weight), &weight.form) else {
            return;
        };
        let (mut target, mut start) = (&mut self.arena[range], 0);
        for &count in counts {
            let (run, rest) = target.split_at_mut(count);
            combine(run, &gradient[start..], |sum, value| if accumulate { sum + value } else { value });
            (target, start) = (rest, start + padded(count));
        }
    }

    fn through_epilogue<'a>(&mut self, op: &'a ConvOp, output: MapId, vectors: &mut Vec<VectorGradient<'a>>) {
        let biases: Vec<&ByChannel> = op.biases.iter().filter(|bias| self.is_trained(bias)).collect();
        let residual = op.residual.filter(|&map| self.flows[map]);
        if biases.is_empty() && residual.is_none() && op.gain == 1.0 {
            return;
        }
        for image in 0..self.count {
            let ranges: TVec<_> =
                [output].into_iter().chain(residual).map(|map| self.schedule.gradients[map].image(image)).collect();
            let (mut slices, _) = arena::split(&mut self.arena, &ranges);
            let residual = residual.and_then(|map| {
                Some(Target {
                    values: slices.pop()?,
                    accumulate: std::mem::replace(&mut self.written[map][image], true),
                })
            });
            let (cpu, gradient) =
                ((self.workspace.engine, &mut self.workspace.pool), (&mut *slices[0], op.conv.filters.outputs));
            let sums = gradient::output_gradient(cpu, gradient, op.gain, residual, &mut self.workspace.scratch);
            vectors.extend(biases.iter().map(|&bias| (bias, image, sums.to_vec())));
        }
    }

    fn through_operator<'a>(
        &mut self,
        step: &'a Step,
        parameters: &mut dyn Parameters,
        vectors: &mut Vec<VectorGradient<'a>>,
    ) {
        let mut maps = step.op.reading().map_or_else(|| step.op.inputs(), |reading| reading.sources.clone());
        maps.retain(|&map| self.flows[map]);
        maps.sort_unstable();
        maps.dedup();
        let mut ranges: Vec<_> = maps.iter().map(|&map| self.gradient_range(map)).collect();
        let filters = if let Op::Conv(op) = &step.op { self.tensor_target(&op.weights) } else { None };
        ranges.extend(filters.iter().map(|(range, _)| range.clone()));
        let affine = step.op.reading().into_iter().flat_map(|reading| &reading.affine);
        let trained_terms: Vec<bool> = affine.map(|affine| self.is_trained(&affine.values)).collect();
        let reaches_input = !maps.is_empty() || trained_terms.contains(&true);

        let (mut slices, others) = arena::split(&mut self.arena, &ranges);
        let filters = filters.and_then(|(_, accumulate)| Some(Target { values: slices.pop()?, accumulate }));
        let places = &self.schedule.gradients;
        let mut targets = Targets { maps: &maps, slices, places, written: &mut self.written };
        let memory = |image| Memory {
            maps: &self.program.maps,
            places: &self.places,
            others: Others(&others),
            image,
            weights: &self.vectors,
        };
        let gradient = |image: usize| Others(&others).get(places[step.output].image(image));
        let (engine, pool, scratch) = (self.workspace.engine, &mut self.workspace.pool, &mut self.workspace.scratch);
        match &step.op {
            Op::Conv(_) | Op::Resample { .. } => {}
            Op::Import(_) => return,
            Op::Attention { attention, inputs } => {
                for image in 0..self.count {
                    let [query, key, value] = inputs.map(|map| memory(image).values(map));
                    let (of_query, rest) = self.buffers[0].split_at_mut(query.len());
                    let (of_key, rest) = rest.split_at_mut(key.len());
                    let mut results = [of_query, of_key, &mut rest[..value.len()]];
                    let read = [query, key, value, memory(image).values(step.output), gradient(image)];
                    attention.gradients((engine, pool), read, results.each_mut().map(|result| &mut **result), scratch);
                    for (&map, result) in inputs.iter().zip(results) {
                        let result = (result, attention.heads * attention.head_size);
                        gradient::output_gradient((engine, pool), result, 1.0, targets.get(map, image), scratch);
                    }
                }
                return;
            }
            Op::Pointwise { pointwise, inputs } => {
                for (image, (part, &map)) in
                    (0..self.count).flat_map(|image| inputs.iter().enumerate().map(move |input| (image, input)))
                {
                    let read: TVec<_> = inputs.iter().map(|&map| memory(image).values(map)).collect();
                    if let Some(target) = targets.cleared(map, image) {
                        pointwise.add_gradient((engine, pool), &read, (part, gradient(image)), target);
                    }
                }
                return;
            }
            Op::LayerNorm { input, epsilon } => {
                for image in 0..self.count {
                    let values = (memory(image).values(*input), self.program.maps[*input].order.channels());
                    if let Some(target) = targets.get(*input, image) {
                        kernels::layer_norm((engine, pool), values, *epsilon, Some(gradient(image)), target);
                    }
                }
                return;
            }
        }

        let Some(reading) = step.op.reading() else { return };
        let reads: Vec<Read> = (0..self.count).map(|image| Read::new(reading, memory(image))).collect();
        let mut adjoint = None;
        if let Op::Conv(op) = &step.op {
            if let (Some(Target { values, accumulate }), Some(name)) = (filters, op.weights.name()) {
                let images: Vec<_> =
                    reads.iter().enumerate().map(|(image, read)| (read.input(reading), gradient(image))).collect();
                op.conv.weight_gradient((engine, pool), &images, Target { values, accumulate }, scratch);
                if !self.keeps {
                    parameters.receive(name, values);
                }
            }
            adjoint = op.conv.adjoint(reading.size).filter(|_| reaches_input).map(|adjoint| {
                let weights = op.weights.values(parameters, &mut self.merged);
                let packed = pack(&adjoint.filters, weights, (engine, pool), &mut self.packed, scratch);
                (&op.conv, adjoint, packed)
            });
        }
        let [of_input, spread] = &mut self.buffers;
        for (image, read) in reads.iter().enumerate().filter(|_| reaches_input) {
            match &adjoint {
                Some((conv, adjoint, packed)) => {
                    let from = spread_gradient(conv, gradient(image), spread);
                    let sources = [Source { values: from, channels: conv.filters.outputs, moments: &[] }];
                    let (depth, stride) = (adjoint.filters.depth(), padded(adjoint.filters.outputs));
                    let (scale, shift) = (&self.neutral[0][..depth], &self.neutral[1][..depth]);
                    let input = Input {
                        sources: &sources,
                        size: conv.spread_size(),
                        upsample: false,
                        scale,
                        shift,
                        silu: false,
                    };
                    let values = &mut of_input[..reading.size[0] * reading.size[1] * stride];
                    let output = Output {
                        values,
                        moments: &mut [],
                        bias: &self.neutral[1][..stride],
                        residual: None,
                        gain: 1.0,
                    };
                    adjoint.run(engine, pool, &input, packed, output, scratch);
                }
                None => of_input[..gradient(image).len()].copy_from_slice(gradient(image)),
            }
            let (input, normal) = (read.input(reading), read.normal.each_ref().map(Vec::as_slice));
            let average = matches!(step.op, Op::Resample { average: true, .. });
            let before_silu = InputGradient::new((engine, pool), &input, (of_input, average), normal, scratch);
            let (mut slope, mut offset) = (vec![0.0; normal[0].len()], vec![0.0; normal[0].len()]);
            let mut norm = NormGradient { slope: &mut slope, offset: &mut offset };
            if let Some(groups) = reading.norm.map(|norm| norm.groups) {
                before_silu.through_norm(groups, normal, &mut norm);
            }
            for (index, &map) in reading.sources.iter().enumerate() {
                if let Some(target) = targets.get(map, image) {
                    before_silu.source((engine, pool), index, &norm, target);
                }
            }
            if trained_terms.contains(&true) {
                let terms = affine_gradients(reading, memory(image), &read.sources, before_silu.sums);
                let trained = reading.affine.iter().zip(terms).zip(&trained_terms).filter(|(_, trained)| **trained);
                vectors.extend(trained.map(|((affine, gradient), _)| (&affine.values, image, gradient)));
            }
        }
    }
}

/// A reading of one image: its sources, and the scale and shift of its norm and of all of it.
struct Read<'a> {
    sources: TVec<Source<'a>>,
    normal: [Vec<f32>; 2],
    whole: [Vec<f32>; 2],
}

impl<'a> Read<'a> {
    fn new(reading: &Reading, memory: Memory<'a>) -> Self {
        let sources = memory.sources(reading);
        let depth = sources.iter().map(|source| padded(source.channels)).sum();
        let (mut scale, mut shift) = (vec![0.0; depth], vec![0.0; depth]);
        Memory::normalise(reading, &sources, &mut scale, &mut shift);
        let normal = [scale.clone(), shift.clone()];
        memory.fold_affine(reading, reading.affine.len(), &mut scale, &mut shift);
        Self { sources, normal, whole: [scale, shift] }
    }

    fn input(&self, reading: &Reading) -> Input<'_> {
        reading.input(&self.sources, &self.whole[0], &self.whole[1])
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
