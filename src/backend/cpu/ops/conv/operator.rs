//! A convolution as an operator, with its forward pass.

use super::layer::ConvOp;
use super::{backward, precision};
use crate::backend::cpu::operand::{MapId, Order};
use crate::backend::cpu::operator::backward::{Backward, BackwardSizing};
use crate::backend::cpu::operator::forward::{ChannelVectors, Forward, add_to};
use crate::backend::cpu::operator::interface::{Operator, Specialisation};
use crate::backend::cpu::operator::prologue::Prologue;
use crate::backend::cpu::operator::workers::BackwardScratch;
use crate::backend::cpu::weight::{ByChannel, Weight};
use crate::kernels::{Algorithm, Encoding, Engine, Filters, Output, PackedFilters, padded};

impl Operator for ConvOp {
    fn describe(&self) -> String {
        let filters = &self.conv.filters;
        let method = match filters.algorithm {
            Algorithm::Direct => format!("direct {}x{}", filters.kernel[0], filters.kernel[1]),
            Algorithm::UpsampleConv => "upsampling 3x3".into(),
            Algorithm::Winograd2 => "winograd F(2)".into(),
            Algorithm::Winograd4 => "winograd F(4)".into(),
        };
        let precision = match filters.encoding {
            Some(Encoding::I8) => ", int8",
            Some(Encoding::F32) => ", f32",
            _ => "",
        };
        let inputs: usize = filters.inputs.iter().sum();
        let [height, width] = self.conv.size;
        let storage = filters.compact.map_or(String::new(), |format| format!(", from {} bits", format.bits()));
        format!("{method} {inputs}>{} at {height}x{width}{precision}{storage}", filters.outputs)
    }

    fn operations(&self) -> usize {
        self.conv.operations()
    }

    fn inputs(&self) -> Vec<MapId> {
        self.biases.iter().filter_map(ByChannel::map).chain(self.residual).chain(self.prologue.maps()).collect()
    }

    fn weights(&self) -> Vec<&Weight> {
        let biases = self.biases.iter().filter_map(ByChannel::weight);
        self.prologue.weights().chain(biases).chain([&self.weights]).collect()
    }

    fn bulk_weight(&self) -> Option<&Weight> {
        Some(&self.weights)
    }

    fn prologue(&self) -> Option<&Prologue> {
        Some(&self.prologue)
    }

    fn specialise(&mut self, setting: &Specialisation) {
        precision::specialise(self, setting);
    }

    fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        self.conv.scratch_len(engine, threads)
    }

    fn moments_len(&self, engine: Engine, _output: &Order) -> usize {
        self.conv.moments_len(engine)
    }

    fn forward(&self, step: &mut Forward) {
        let memory = step.memory;
        let ChannelVectors { scale, shift, bias } = step.vectors;
        let sources = self.prologue.input_maps(memory);
        let input = self.prologue.prepare(memory, &sources, scale, shift);
        let bias = &mut bias[..padded(self.conv.filters.outputs)];
        bias.fill(0.0);
        for term in &self.biases {
            add_to(bias, memory.by_channel(term));
        }
        let output = Output {
            values: step.values,
            // The epilogue gathers the statistics while it has the values in registers.
            moments: std::mem::take(&mut step.moments),
            bias,
            residual: self.residual.map(|map| memory.values(map)),
            gain: self.gain,
            relu: self.relu,
        };
        let weights = PackedFilters { words: step.bulk_weight, branch: memory.overlay.branch(&self.weights) };
        let conv = memory.overlay.conv(&self.weights, &self.conv);
        conv.run(step.engine, step.pool, &input, weights, output, step.scratch);
    }

    fn missing_gradient(&self) -> Option<&'static str> {
        // The adjoint has the opposite padding, which would then be negative.
        self.adjoint().is_none().then_some("Conv with more padding than taps")
    }

    fn saved_for_backward(&self, _output: MapId) -> Vec<MapId> {
        self.prologue.maps()
    }

    fn adjoint_filters(&self) -> Option<Filters> {
        self.adjoint().map(|adjoint| adjoint.filters)
    }

    fn backward_scratch(&self, sizing: &BackwardSizing) -> BackwardScratch {
        backward::scratch(self, sizing)
    }

    fn backward(&self, step: &mut Backward) {
        backward::run(self, step);
    }
}
