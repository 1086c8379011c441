//! The backward pass of a prologue. Its norm and its activation are computed again from the sources.

use super::forward::multiply_by;
use super::prologue::{self, Prologue, TermKind};
use super::tape_memory::{Image, TapeMemory};
use super::workers::{BackwardScratch, Worker, Workers};
use crate::backend::cpu::operand::Operand;
use crate::kernels::gradient::{InputGradient, NormGradient, Normalisation};
use crate::kernels::{Input, InputMap, padded};

/// One image on its way back through a prologue.
pub struct PrologueImage<'a> {
    prologue: &'a Prologue,
    pub image: Image<'a>,
    sources: Vec<InputMap<'a>>,
    /// The norm alone.
    norm: ScaleAndShift,
    /// The norm and the affine terms.
    folded: ScaleAndShift,
    /// It is empty until [`Self::backward`] has run.
    pub affine_gradients: AffineGradients,
}

/// One image's gradient of each affine term's values.
#[derive(Default)]
pub struct AffineGradients(Vec<Vec<f32>>);

#[derive(Clone, Default)]
struct ScaleAndShift {
    scale: Vec<f32>,
    shift: Vec<f32>,
}

impl ScaleAndShift {
    fn identity(depth: usize) -> Self {
        Self { scale: vec![1.0; depth], shift: vec![0.0; depth] }
    }
}

impl Prologue {
    /// Whether any of its sources or terms needs a gradient.
    pub fn requires_grad(&self, memory: &TapeMemory) -> bool {
        self.sources.iter().any(|&map| memory.requires_grad[map])
            || self.affine.iter().any(|term| memory.vector_requires_grad(&term.values))
    }

    pub fn backward_scratch(&self, maps: &[Operand]) -> BackwardScratch {
        let depth = self.sources.iter().map(|&map| maps[map].padded_channels()).sum();
        let source_pixels = maps[self.sources[0]].order.pixels();
        BackwardScratch {
            scratch: InputGradient::scratch_len(source_pixels, depth),
            input_gradient: self.size[0] * self.size[1] * depth,
            ..Default::default()
        }
    }

    /// Computes each image's scales and shifts again.
    pub fn recompute<'a>(&'a self, workers: &mut Workers, images: Vec<Image<'a>>) -> Vec<PrologueImage<'a>> {
        let start = |image: Image<'a>| PrologueImage {
            prologue: self,
            sources: self.input_maps(image.memory).into_vec(),
            image,
            norm: ScaleAndShift::default(),
            folded: ScaleAndShift::default(),
            affine_gradients: AffineGradients::default(),
        };
        let mut images: Vec<_> = images.into_iter().map(start).collect();
        workers.for_each(&mut images, |_, image| image.recompute());
        images
    }

    /// Passes each image's gradients on to the weights or maps that the terms are.
    pub fn add_affine_gradients(&self, memory: &mut TapeMemory, images: &[AffineGradients]) {
        for (index, term) in self.affine.iter().enumerate() {
            let gradients = images.iter().filter_map(|image| image.0.get(index));
            memory.add_vector_gradients(&term.values, gradients.map(Vec::as_slice));
        }
    }
}

impl PrologueImage<'_> {
    fn recompute(&mut self) {
        self.norm = ScaleAndShift::identity(prologue::depth(&self.sources));
        self.prologue.normalise(&self.sources, &mut self.norm.scale, &mut self.norm.shift);
        self.folded = self.norm.clone();
        let ScaleAndShift { scale, shift } = &mut self.folded;
        prologue::fold_affine(&self.prologue.affine, self.image.memory, scale, shift);
    }

    /// What the forward pass gave its kernel.
    pub fn input(&self) -> Input<'_> {
        self.prologue.input(&self.sources, &self.folded.scale, &self.folded.shift)
    }

    /// Goes on from [`Worker::input_gradient`], which holds the gradient of the prologue's result, or with `average`
    /// that of its 2x2 means.
    pub fn backward(&mut self, worker: &mut Worker, average: bool) {
        let Worker { workspace, pool, input_gradient, .. } = worker;
        let engine = workspace.engine;
        let input = self.prologue.input(&self.sources, &self.folded.scale, &self.folded.shift);
        let normalisation = Normalisation { scale: &self.norm.scale, shift: &self.norm.shift };
        let before_silu =
            InputGradient::new(engine, pool, &input, input_gradient, average, normalisation, &mut workspace.scratch);

        let depth = prologue::depth(&self.sources);
        let mut norm_gradient = NormGradient { slope: &mut vec![0.0; depth], offset: &mut vec![0.0; depth] };
        if let Some(norm) = self.prologue.norm {
            before_silu.through_norm(norm.groups, normalisation, &mut norm_gradient);
        }
        for (index, &map) in self.prologue.sources.iter().enumerate() {
            if let Some(target) = self.image.target(map) {
                before_silu.source(engine, pool, index, &norm_gradient, target);
            }
        }
        let folded_gradient = ScaleAndShift {
            scale: self.with_zero_padding(before_silu.product_sums),
            shift: self.with_zero_padding(before_silu.gradient_sums),
        };
        self.affine_gradients = self.unfold(folded_gradient);
    }

    fn with_zero_padding(&self, values: &[f32]) -> Vec<f32> {
        let mut values = values.to_vec();
        let mut start = 0;
        for source in &self.sources {
            values[start + source.channels..start + padded(source.channels)].fill(0.0);
            start += padded(source.channels);
        }
        values
    }

    /// The gradient of each affine term, from that of the scale and the shift that they all fold to.
    fn unfold(&self, mut gradient: ScaleAndShift) -> AffineGradients {
        let terms = &self.prologue.affine;
        let memory = self.image.memory;
        let depth = gradient.scale.len();
        let mut gradients = Vec::new();
        for (index, term) in terms.iter().enumerate().rev() {
            if term.kind == TermKind::Shift {
                gradients.push(gradient.shift.clone());
                continue;
            }
            let mut before = ScaleAndShift::identity(depth);
            prologue::fold_affine(&terms[..index], memory, &mut before.scale, &mut before.shift);
            let at_channel = |at: usize| gradient.scale[at] * before.scale[at] + gradient.shift[at] * before.shift[at];
            gradients.push((0..depth).map(at_channel).collect());
            multiply_by(&mut gradient.scale, memory.by_channel(&term.values));
            multiply_by(&mut gradient.shift, memory.by_channel(&term.values));
        }
        gradients.reverse();
        AffineGradients(gradients)
    }
}
