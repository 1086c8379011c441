//! Where weights come from, when they are packed or read by a differentiated pass.

use crate::backend::cpu::weight::{Constant, Weight};
use crate::checkpoint::adapter::AdaptedTensors;
use crate::tensor::TensorMap;

/// The weights that a pass reads.
pub trait Parameters {
    /// A tensor's values, which may be made in `scratch`.
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32];

    /// Takes a part of the gradient of a tensor whose gradient the tape does not keep.
    fn receive(&mut self, _name: &str, _gradient: &[f32]) {}
}

impl Parameters for TensorMap {
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        self.values_in(name, scratch)
    }
}

impl Parameters for AdaptedTensors {
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        self.values_in(name, scratch)
    }
}

pub fn current_values<'a>(weight: &'a Weight, parameters: &'a dyn Parameters, scratch: &'a mut Vec<f32>) -> &'a [f32] {
    constant_values(&weight.constant, parameters, scratch)
}

pub fn constant_values<'a>(
    constant: &'a Constant,
    parameters: &'a dyn Parameters,
    scratch: &'a mut Vec<f32>,
) -> &'a [f32] {
    match constant {
        Constant::Stored(name) => parameters.values(name, scratch),
        Constant::Inline(values) => values,
    }
}
