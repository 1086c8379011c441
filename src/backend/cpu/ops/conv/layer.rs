//! A convolution's parts.

use serde::{Deserialize, Serialize};

use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::operator::prologue::Prologue;
use crate::backend::cpu::weight::{ByChannel, Form, Weight};
use crate::kernels::{Compact, Conv, Filters};

/// `(conv(prologue) + biases + residual) * gain`, perhaps rectified.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConvOp {
    pub prologue: Prologue,
    pub conv: Conv,
    pub weights: Weight,
    pub biases: Vec<ByChannel>,
    pub residual: Option<MapId>,
    pub gain: f32,
    pub relu: bool,
    pub traits: WeightTraits,
}

/// What the values of the network's weights say about one layer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct WeightTraits {
    /// Each of these makes its rounding errors count for so much that `half` runs it in `f32`; see `sensitivity.rs`.
    pub feeds_sharp_attention: bool,
    pub reads_offset: bool,
    /// The storage that holds its weights exactly, if they come from a quantised file.
    pub grid: Option<Compact>,
}

impl ConvOp {
    /// Changes the filters both where they are multiplied and where they are packed.
    pub fn change_filters(&mut self, change: impl FnOnce(&mut Filters)) {
        change(&mut self.conv.filters);
        self.weights.form = Form::Filters(self.conv.filters.clone());
    }

    /// The convolution, on the same weights, that gives the gradient of this one's input.
    pub fn adjoint(&self) -> Option<Conv> {
        self.conv.adjoint(self.prologue.size)
    }
}
