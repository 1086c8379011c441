//! The feature maps of a differentiated pass, their gradients and the weights' gradients, all in one arena.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use super::forward::{Memory, add_to};
use crate::backend::cpu::arena::{self, Place, Readable};
use crate::backend::cpu::operand::{MapId, Operand};
use crate::backend::cpu::overlay::Overlay;
use crate::backend::cpu::weight::{ByChannel, Form, Weight};
use crate::kernels::gradient::GradientTarget;
use crate::kernels::{AlignedBuffer, padded};

pub struct TapeMemory {
    pub arena: AlignedBuffer,
    pub maps: Vec<Operand>,
    /// Where each map was last computed.
    pub places: Vec<Place>,
    /// Where each map's gradient lies.
    pub gradients: Vec<Place>,
    pub requires_grad: Vec<bool>,
    /// Whether each map's gradient has been written to in this backward pass.
    pub has_gradient: Vec<bool>,
    pub tensors: TensorGradients,
    /// The weights that have a value for each channel, packed.
    pub vectors: Vec<f32>,
    /// The images in this pass.
    pub count: usize,
}

/// The gradients of the tensors that are trained.
pub struct TensorGradients {
    /// Where each lies in the arena, by its tensor's name.
    pub ranges: BTreeMap<String, Range<usize>>,
    /// Whether they are summed over layers and passes. If not, each lasts only for one step.
    pub are_kept: bool,
    /// The starts of those that hold a sum.
    pub started: HashSet<usize>,
}

/// Where a gradient is to be written.
struct Destination {
    range: Range<usize>,
    accumulate: bool,
}

impl TensorGradients {
    pub fn is_trained(&self, weight: &Weight) -> bool {
        weight.name().is_some_and(|name| self.ranges.contains_key(name))
    }

    /// `None` if the weight is not trained. Otherwise the caller must write its gradient.
    fn claim(&mut self, weight: &Weight) -> Option<Destination> {
        let range = self.ranges.get(weight.name()?)?.clone();
        let accumulate = self.are_kept && !self.started.insert(range.start);
        Some(Destination { range, accumulate })
    }
}

/// One image's part of a backward step.
pub struct Image<'a> {
    pub memory: Memory<'a>,
    pub output_gradient: &'a [f32],
    targets: BTreeMap<MapId, GradientTarget<'a>>,
}

impl Image<'_> {
    /// The gradient of an input, if it requires one. The caller must write all of it.
    pub fn target(&mut self, map: MapId) -> Option<GradientTarget<'_>> {
        let GradientTarget { values, accumulate } = self.targets.get_mut(&map)?;
        Some(GradientTarget { values, accumulate: std::mem::replace(accumulate, true) })
    }
}

/// One image's output gradient, to be changed in place, and the gradient of a map that was added to the output.
pub struct OutputGradient<'a> {
    pub values: &'a mut [f32],
    pub residual: Option<GradientTarget<'a>>,
}

impl TapeMemory {
    pub fn vector_requires_grad(&self, values: &ByChannel) -> bool {
        match values {
            ByChannel::Weight(weight) => self.tensors.is_trained(weight),
            ByChannel::Map(map) => self.requires_grad[*map],
        }
    }

    /// Where the gradients of these maps lie, image by image.
    fn gradient_ranges(&self, maps: &[MapId]) -> Vec<Range<usize>> {
        let of_image = |image: usize| maps.iter().map(move |&map| self.gradients[map].image(image));
        (0..self.count).flat_map(of_image).collect()
    }

    /// Lends `work` each image of the step that computes `output`, with the gradients of `inputs` to write. It also
    /// gets the gradient of `weight` to write, if that is trained.
    pub fn with_images<T>(
        &mut self,
        output: MapId,
        inputs: &[MapId],
        weight: Option<&Weight>,
        work: impl FnOnce(Vec<Image>, Option<GradientTarget>) -> T,
    ) -> T {
        let mut inputs: Vec<MapId> = inputs.iter().copied().filter(|&map| self.requires_grad[map]).collect();
        inputs.sort_unstable();
        inputs.dedup();
        let destination = weight.and_then(|weight| self.tensors.claim(weight));
        let mut ranges = self.gradient_ranges(&inputs);
        ranges.extend(destination.iter().map(|destination| destination.range.clone()));

        let (slices, pieces) = arena::split(&mut self.arena, &ranges);
        let readable = Readable(&pieces);
        let mut slices = slices.into_iter();
        let mut images = Vec::new();
        for image in 0..self.count {
            let mut targets = BTreeMap::new();
            for (&map, values) in inputs.iter().zip(&mut slices) {
                targets.insert(map, GradientTarget { values, accumulate: self.has_gradient[map] });
            }
            let memory = Memory {
                maps: &self.maps,
                places: &self.places,
                arena: readable,
                image,
                weights: &self.vectors,
                overlay: Overlay::none(),
            };
            images.push(Image { memory, output_gradient: readable.get(self.gradients[output].image(image)), targets });
        }
        inputs.iter().for_each(|&map| self.has_gradient[map] = true);
        let weight_target = destination
            .zip(slices.next())
            .map(|(destination, values)| GradientTarget { values, accumulate: destination.accumulate });
        work(images, weight_target)
    }

    /// Each image's gradient of `output`. The caller must write those of `residual`, which must require them.
    pub fn output_gradients(&mut self, output: MapId, residual: Option<MapId>) -> Vec<OutputGradient<'_>> {
        let maps: Vec<MapId> = [output].into_iter().chain(residual).collect();
        let accumulate = residual.is_some_and(|map| std::mem::replace(&mut self.has_gradient[map], true));
        let ranges = self.gradient_ranges(&maps);
        let (slices, _) = arena::split(&mut self.arena, &ranges);
        let mut slices = slices.into_iter();
        let mut images = Vec::new();
        while let Some(values) = slices.next() {
            let residual = residual.and_then(|_| slices.next()).map(|values| GradientTarget { values, accumulate });
            images.push(OutputGradient { values, residual });
        }
        images
    }

    /// Passes on each image's gradient of a vector with a value for each padded channel, if it requires one.
    pub fn add_vector_gradients<'a>(&mut self, vector: &ByChannel, gradients: impl Iterator<Item = &'a [f32]>) {
        match vector {
            ByChannel::Map(map) if self.requires_grad[*map] => {
                let accumulate = std::mem::replace(&mut self.has_gradient[*map], true);
                for (image, gradient) in gradients.enumerate() {
                    store_or_add(&mut self.arena[self.gradients[*map].image(image)], gradient, accumulate);
                }
            }
            ByChannel::Weight(weight @ Weight { form: Form::Channels(counts), .. }) => {
                let Some(Destination { range, accumulate }) = self.tensors.claim(weight) else { return };
                for (image, mut gradient) in gradients.enumerate() {
                    // The tensor has no padding between the maps' channels.
                    let mut target = &mut self.arena[range.clone()];
                    for &count in counts {
                        let (channels, rest) = target.split_at_mut(count);
                        store_or_add(channels, gradient, accumulate || image > 0);
                        target = rest;
                        gradient = &gradient[padded(count)..];
                    }
                }
            }
            _ => {}
        }
    }
}

fn store_or_add(target: &mut [f32], gradient: &[f32], accumulate: bool) {
    if accumulate {
        add_to(target, gradient);
    } else {
        target.iter_mut().zip(gradient).for_each(|(target, value)| *target = *value);
    }
}
