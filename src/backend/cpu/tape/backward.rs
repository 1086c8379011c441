//! One step of the backward pass, for all the images of a pass.

use std::ops::Range;

use super::super::arena::{self, Others};
use super::super::program::{ByChannel, ConvOp, Form, MapId, Op, Step, Weight};
use super::super::step::{Memory, Workspace, combine};
use super::crew::Layer;
use super::image::Image;
use super::{Parameters, Tape};
use crate::kernels::gradient::{self, Target};
use crate::kernels::padded;

impl Tape {
    fn is_trained(&self, values: &ByChannel) -> bool {
        match values {
            ByChannel::Weight(weight) => weight.name().is_some_and(|name| self.trained.contains_key(name)),
            ByChannel::Map(map) => self.flows[*map],
        }
    }

    /// Where each image's gradient of each of these maps lies, image by image.
    fn gradient_ranges(&self, maps: &[MapId]) -> Vec<Range<usize>> {
        (0..self.count)
            .flat_map(|image| maps.iter().map(move |&map| self.schedule.gradients[map].image(image)))
            .collect()
    }

    /// Where a trained tensor's gradient lies, and whether something has been written there.
    fn tensor_target(&mut self, weight: &Weight) -> Option<(Range<usize>, bool)> {
        let (name, &len) = self.trained.get_key_value(weight.name()?)?;
        let start = self.schedule.tensor_gradients[name];
        Some((start..start + len, self.keeps && !self.summed.insert(start)))
    }

    /// Passes on each image's gradient of a vector with a value for each padded channel.
    fn add_vector_gradients<'a>(&mut self, values: &ByChannel, gradients: impl Iterator<Item = &'a [f32]>) {
        let put = |target: &mut [f32], gradient: &[f32], accumulate: bool| {
            combine(target, gradient, |sum, value| if accumulate { sum + value } else { value });
        };
        match values {
            ByChannel::Map(map) if self.flows[*map] => {
                let accumulate = std::mem::replace(&mut self.written[*map], true);
                for (image, gradient) in gradients.enumerate() {
                    put(&mut self.arena[self.schedule.gradients[*map].image(image)], gradient, accumulate);
                }
            }
            ByChannel::Weight(weight @ Weight { form: Form::Channels(counts), .. }) => {
                let Some((range, accumulate)) = self.tensor_target(weight) else { return };
                for (image, mut gradient) in gradients.enumerate() {
                    let mut target = &mut self.arena[range.clone()];
                    for &count in counts {
                        let (run, rest) = target.split_at_mut(count);
                        put(run, gradient, accumulate || image > 0);
                        (target, gradient) = (rest, &gradient[padded(count)..]);
                    }
                }
            }
            _ => {}
        }
    }

    pub(super) fn step_backward(&mut self, step: &Step, parameters: &mut dyn Parameters) {
        if let Op::Conv(op) = &step.op {
            self.through_epilogue(op, step.output);
        }
        let affine = self.through_operator(step, parameters);
        for (index, term) in step.op.reading().into_iter().flat_map(|reading| &reading.affine).enumerate() {
            self.add_vector_gradients(&term.values, affine.iter().filter_map(|image| Some(&image.get(index)?[..])));
        }
    }

    fn through_epilogue(&mut self, op: &ConvOp, output: MapId) {
        let residual = op.residual.filter(|&map| self.flows[map]);
        if residual.is_none() && op.gain == 1.0 && !op.biases.iter().any(|bias| self.is_trained(bias)) {
            return;
        }
        let maps: Vec<MapId> = [output].into_iter().chain(residual).collect();
        let accumulate = residual.is_some_and(|map| std::mem::replace(&mut self.written[map], true));
        let ranges = self.gradient_ranges(&maps);
        let (mut slices, _) = arena::split(&mut self.arena, &ranges);
        let mut images: Vec<_> = slices.chunks_exact_mut(maps.len()).map(|slices| (slices, Vec::new())).collect();
        self.crew.each(&mut images, |worker, (slices, sums), _, _| {
            let (Workspace { engine, pool, scratch, .. }, (own, rest)) =
                (&mut worker.workspace, slices.split_at_mut(1));
            let residual = rest.first_mut().map(|values| Target { values, accumulate });
            *sums = gradient::output_gradient(
                (*engine, pool),
                (own[0], op.conv.filters.outputs),
                op.gain,
                residual,
                scratch,
            )
            .into();
        });
        let sums: Vec<Vec<f32>> = images.into_iter().map(|(_, sums)| sums).collect();
        drop(slices);
        op.biases.iter().for_each(|bias| self.add_vector_gradients(bias, sums.iter().map(Vec::as_slice)));
    }

    /// Returns each image's gradients of the reading's affine maps.
    fn through_operator(&mut self, step: &Step, parameters: &mut dyn Parameters) -> Vec<Vec<Vec<f32>>> {
        let reading = step.op.reading();
        let mut maps = reading.map_or_else(|| step.op.inputs(), |reading| reading.sources.clone());
        maps.retain(|&map| self.flows[map]);
        maps.sort_unstable();
        maps.dedup();
        let reaches_input = !maps.is_empty()
            || reading.is_some_and(|reading| reading.affine.iter().any(|affine| self.is_trained(&affine.values)));
        let filters = if let Op::Conv(op) = &step.op { self.tensor_target(&op.weights) } else { None };
        let mut ranges = self.gradient_ranges(&maps);
        ranges.extend(filters.iter().map(|(range, _)| range.clone()));

        let (mut slices, others) = arena::split(&mut self.arena, &ranges);
        let filters = filters.and_then(|(_, accumulate)| Some(Target { values: slices.pop()?, accumulate }));
        let (mut slices, others) = (slices.into_iter(), Others(&others));
        let images = (0..self.count).map(|image| {
            let memory =
                Memory { maps: &self.program.maps, places: &self.places, others, image, weights: &self.vectors };
            let targets = maps
                .iter()
                .zip(&mut slices)
                .map(|(&map, values)| (map, Target { values: &mut *values, accumulate: self.written[map] }));
            Image::new(memory, others.get(self.schedule.gradients[step.output].image(image)), targets.collect())
        });
        let mut images: Vec<Image> = images.collect();
        maps.iter().for_each(|&map| self.written[map] = true);
        if let Some(reading) = reading {
            self.crew.each(&mut images, |_, image, _, _| image.prepare(reading));
        }
        if let Op::Conv(op) = &step.op {
            if let (Some(Target { values, accumulate }), Some(name)) = (filters, op.weights.name()) {
                let sources: Vec<_> = images.iter().map(|image| image.memory.sources(&op.reading)).collect();
                let pairs: Vec<_> = images
                    .iter()
                    .zip(&sources)
                    .map(|(image, sources)| (image.input(&op.reading, sources), image.gradient))
                    .collect();
                let Workspace { engine, pool, scratch, .. } = &mut self.crew.all.workspace;
                op.conv.weight_gradient((*engine, pool), &pairs, Target { values, accumulate }, scratch);
                if !self.keeps {
                    parameters.receive(name, values);
                }
            }
            if let Some(adjoint) = op.conv.adjoint(op.reading.size).filter(|_| reaches_input) {
                self.crew.pack(
                    Layer::Adjoint(step.output),
                    &adjoint.filters,
                    op.weights.values(parameters, &mut self.merged),
                );
            }
        }
        if reaches_input {
            self.crew.each(&mut images, |worker, image, packed, neutral| image.run(step, worker, packed, neutral));
        }
        images.into_iter().map(|image| image.affine).collect()
    }
}
