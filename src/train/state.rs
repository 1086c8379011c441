//! The weights as training has changed them, over the mapped ones that it began with.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2};

use crate::backend::cpu::tape::Parameters;
use crate::bundle::Weights;
use crate::export::adapter;
use crate::sampler::Generator;

/// A trained tensor. With LoRA its values are the first factor and then the second.
pub struct Tensor {
    /// Its values, Adam's two moments, and the values' moving average.
    pub moving: [Vec<f32>; 4],
    /// With LoRA, the factors' gradient.
    pub gradient: Vec<f32>,
}

pub struct State {
    pub base: Weights,
    pub tensors: BTreeMap<String, Tensor>,
    pub rank: Option<usize>,
    /// Whether passes read the moving average.
    pub averaged: bool,
    pub step: usize,
}

fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len)
        .ok()
        .context("there is no room for the optimiser's state; --lora-rank 8 needs far less")?;
    values.resize(len, 0.0);
    Ok(values)
}

impl State {
    /// The state before the first step. An adapter starts as PEFT's does, changing nothing.
    pub fn new(base: Weights, trained: &BTreeMap<String, usize>, rank: Option<usize>, seed: u64) -> Result<Self> {
        let (mut generator, mut tensors) = (Generator::new(seed), BTreeMap::new());
        for (name, &len) in trained {
            let (rows, columns) = (base.shape(name)[0], len / base.shape(name)[0]);
            let len = rank.map_or(len, |rank| rank * (rows + columns));
            let [mut values, first, second, mut average] = [zeros(len)?, zeros(len)?, zeros(len)?, zeros(len)?];
            match rank {
                Some(rank) => {
                    values[..rank * columns].fill_with(|| (2.0 * generator.uniform() - 1.0) / (columns as f32).sqrt())
                }
                None => values.copy_from_slice(base.values(name)),
            }
            base.release();
            average.copy_from_slice(&values);
            tensors.insert(
                name.clone(),
                Tensor { moving: [values, first, second, average], gradient: zeros(rank.map_or(0, |_| len))? },
            );
        }
        Ok(Self { base, tensors, rank, averaged: false, step: 0 })
    }

    /// A trained tensor's values, cut into an adapter's two factors.
    pub fn factors(&self, name: &str) -> [&[f32]; 2] {
        let values = &self.tensors[name].moving[if self.averaged { 3 } else { 0 }];
        values.split_at(values.len() - self.rank.unwrap_or(0) * self.base.shape(name)[0]).into()
    }
}

impl Parameters for State {
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        match (self.tensors.contains_key(name), self.rank) {
            (false, _) => self.base.values(name),
            (true, None) => self.factors(name)[0],
            (true, Some(rank)) => {
                self.base.values(name).clone_into(scratch);
                // Reading it again from the system's cache costs less than the room that it would take.
                self.base.release();
                adapter::merge(scratch, self.factors(name), rank, 1.0).expect("the factors were made for this tensor");
                scratch
            }
        }
    }

    fn receive(&mut self, name: &str, gradient: &[f32]) {
        let (Some(rank), Some(tensor)) = (self.rank, self.tensors.get_mut(name)) else { return };
        let (rows, columns) = (self.base.shape(name)[0], gradient.len() / self.base.shape(name)[0]);
        let ((down, up), (of_down, of_up)) =
            (tensor.moving[0].split_at(rank * columns), tensor.gradient.split_at_mut(rank * columns));
        let mut chain = || -> Result<()> {
            let (down, up) =
                (ArrayView2::from_shape((rank, columns), down)?, ArrayView2::from_shape((rows, rank), up)?);
            let gradient = ArrayView2::from_shape((rows, columns), gradient)?;
            general_mat_mul(
                1.0,
                &up.t(),
                &gradient,
                1.0,
                &mut ArrayViewMut2::from_shape((rank, columns), &mut *of_down)?,
            );
            general_mat_mul(1.0, &gradient, &down.t(), 1.0, &mut ArrayViewMut2::from_shape((rows, rank), &mut *of_up)?);
            Ok(())
        };
        chain().expect("the factors were made for this tensor");
    }
}
