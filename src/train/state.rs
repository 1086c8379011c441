//! The weights as training has changed them, over the mapped ones that it began with.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};

use super::mode::Mode;
use crate::backend::cpu::tape::Parameters;
use crate::checkpoint::adapter::Factors;
use crate::error::{Field, message};
use crate::kernels::gradient::AdamState;
use crate::sampler::Generator;
use crate::tensor::TensorMap;

/// What the optimiser holds for one tensor. With LoRA each array is the down factor and then the up factor.
pub struct TrainedTensor {
    pub values: Vec<f32>,
    first_moment: Vec<f32>,
    second_moment: Vec<f32>,
    /// The moving average of the values, which is the model that is published.
    average: Vec<f32>,
    /// Empty unless it is an adapter's, since the tape keeps the others.
    pub gradient: Vec<f32>,
}

impl TrainedTensor {
    /// In the order of a checkpoint.
    pub fn arrays(&self) -> [&[f32]; 4] {
        [&self.values, &self.first_moment, &self.second_moment, &self.average]
    }

    pub fn arrays_mut(&mut self) -> [&mut [f32]; 4] {
        [&mut self.values, &mut self.first_moment, &mut self.second_moment, &mut self.average]
    }

    pub fn adam_state(&mut self) -> AdamState<'_> {
        let [values, first_moment, second_moment, average] = self.arrays_mut();
        AdamState { values, first_moment, second_moment, average }
    }
}

/// Which of a trained tensor's values a pass reads.
#[derive(Clone, Copy)]
pub enum Version {
    Current,
    Averaged,
}

pub struct State {
    pub base: TensorMap,
    pub tensors: BTreeMap<String, TrainedTensor>,
    pub mode: Mode,
    pub version: Version,
    pub step: usize,
}

fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    let reserved = values.try_reserve_exact(len).ok();
    reserved.with_context(|| {
        message!("there is no room for the optimiser's state; ", Field::LoraRank, " 8 needs far less")
    })?;
    values.resize(len, 0.0);
    Ok(values)
}

impl State {
    /// The state before the first step, for tensors of these names and lengths.
    pub fn new(base: TensorMap, trained: &BTreeMap<String, usize>, mode: Mode, seed: u64) -> Result<Self> {
        let mut generator = Generator::new(seed);
        let mut tensors = BTreeMap::new();
        for (name, &full_len) in trained {
            let mut values;
            let mut gradient = Vec::new();
            if let Mode::Lora { rank } = mode {
                let outputs = base.shape(name)[0];
                let inputs = full_len / outputs;
                // As in PEFT: the down factor is random and the up factor zero, so the adapter changes nothing yet.
                values = zeros(rank * (outputs + inputs))?;
                values[..rank * inputs].fill_with(|| (2.0 * generator.uniform() - 1.0) / (inputs as f32).sqrt());
                gradient = zeros(values.len())?;
            } else {
                values = zeros(full_len)?;
                values.copy_from_slice(&base.values(name));
                base.release();
            }
            let len = values.len();
            let mut average = zeros(len)?;
            average.copy_from_slice(&values);
            let tensor =
                TrainedTensor { values, first_moment: zeros(len)?, second_moment: zeros(len)?, average, gradient };
            tensors.insert(name.clone(), tensor);
        }
        Ok(Self { base, tensors, mode, version: Version::Current, step: 0 })
    }

    fn own_values(&self, name: &str) -> Option<&[f32]> {
        let tensor = self.tensors.get(name)?;
        Some(match self.version {
            Version::Current => &tensor.values,
            Version::Averaged => &tensor.average,
        })
    }

    /// The adapter's factors for a tensor, if it has one.
    pub fn factors(&self, name: &str) -> Option<Factors<'_>> {
        let rank = self.mode.lora_rank()?;
        let values = self.own_values(name)?;
        let (down, up) = values.split_at(values.len() - rank * self.base.shape(name)[0]);
        Some(Factors { down, up, rank })
    }

    /// A tensor's values with any adapter merged in, or `None` if training leaves it as it is.
    pub fn changed_values(&self, name: &str) -> Result<Option<Cow<'_, [f32]>>> {
        let Some(factors) = self.factors(name) else { return Ok(self.own_values(name).map(Cow::Borrowed)) };
        let mut merged = self.base.values(name).into_owned();
        factors.merge_into(&mut merged, 1.0)?;
        Ok(Some(merged.into()))
    }
}

impl Parameters for State {
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        let Some((factors, base)) = self.factors(name).zip(self.base.get(name)) else {
            return self.own_values(name).unwrap_or_else(|| self.base.values_in(name, scratch));
        };
        let merged = base.copy_to(scratch);
        // Reading it again from the system's cache costs less than the room that it would take.
        self.base.release();
        factors.merge_into(merged, 1.0).expect("the factors were made for this tensor");
        merged
    }

    fn receive(&mut self, name: &str, gradient: &[f32]) {
        let (Mode::Lora { rank }, Some(tensor)) = (self.mode, self.tensors.get_mut(name)) else { return };
        let outputs = self.base.shape(name)[0];
        add_factor_gradients(tensor, gradient, outputs, rank).expect("the factors were made for this tensor");
    }
}

/// The chain rule, from the gradient of the merged `[outputs][inputs]` weights to those of the two factors.
fn add_factor_gradients(tensor: &mut TrainedTensor, gradient: &[f32], outputs: usize, rank: usize) -> Result<()> {
    let inputs = gradient.len() / outputs;
    let gradient = ArrayView2::from_shape((outputs, inputs), gradient)?;
    let (down, up) = tensor.values.split_at(rank * inputs);
    let down = ArrayView2::from_shape((rank, inputs), down)?;
    let up = ArrayView2::from_shape((outputs, rank), up)?;
    let (of_down, of_up) = tensor.gradient.split_at_mut(rank * inputs);
    general_mat_mul(1.0, &up.t(), &gradient, 1.0, &mut ArrayViewMut2::from_shape((rank, inputs), of_down)?);
    general_mat_mul(1.0, &gradient, &down.t(), 1.0, &mut ArrayViewMut2::from_shape((outputs, rank), of_up)?);
    Ok(())
}
