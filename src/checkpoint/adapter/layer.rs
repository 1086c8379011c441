//! From the tensors that an adapter holds for one layer to the changes of that layer's weights and bias.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::config::AdapterConfig;
use super::delta::{Channels, Delta, Magnitudes, Update};
use super::keys::{Factor, Part, Side};
use super::matrix::{Matrix, Product, size_of_shape};
use crate::tensor::MappedTensor;

/// Adapters in use have up to about half of this.
const HIGHEST_RANK: usize = 2048;

pub struct Layer {
    /// As the adapter spells it.
    pub name: String,
    /// Each is taken out as it is used, so that none is passed over.
    pub parts: BTreeMap<Part, MappedTensor>,
}

impl Layer {
    /// The change to a bias of this shape, or to a layer that has none.
    pub fn take_bias_delta(&mut self, shape: Option<&[usize]>) -> Result<Option<Delta>> {
        let Some(difference) = self.parts.remove(&Part::BiasDiff) else { return Ok(None) };
        let shape = shape.with_context(|| format!("it changes the bias of `{}`, which this model lacks", self.name))?;
        let shapes = format!("{:?}", difference.shape());
        let update = Update::Plain(Matrix::Whole(difference));
        let size = self.checked_size(&update, shape, &shapes)?;
        Ok(Some(Delta { update, scale: 1.0, magnitudes: None, size }))
    }

    /// The change to weights of this shape, which all the remaining parts must belong to.
    pub fn into_weight_delta(mut self, shape: &[usize], config: Option<&AdapterConfig>) -> Result<Option<Delta>> {
        if self.parts.is_empty() {
            return Ok(None);
        }
        let alpha = self.parts.remove(&Part::Alpha);
        let magnitudes = self.take_magnitudes(shape)?;
        let shapes: Vec<String> = self.parts.values().map(|tensor| format!("{:?}", tensor.shape())).collect();
        let update = self.take_update()?;
        let name = &self.name;
        ensure!(self.parts.is_empty(), "it has tensors of more than one method for `{name}`; save it again");
        let size = self.checked_size(&update, shape, &shapes.join(" and "))?;
        let scale = self.scale(&update, alpha, config)?;
        Ok(Some(Delta { update, scale, magnitudes, size }))
    }

    fn checked_size(&self, update: &Update, shape: &[usize], own_shapes: &str) -> Result<[usize; 2]> {
        update.size().filter(|&size| size_of_shape(shape) == Some(size)).with_context(|| {
            format!(
                "what it holds for `{}` is of shape {own_shapes}, but the model's tensor is {shape:?}; use the model that it was trained on",
                self.name
            )
        })
    }

    fn scale(&self, update: &Update, alpha: Option<MappedTensor>, config: Option<&AdapterConfig>) -> Result<f32> {
        let name = &self.name;
        let scale = match (alpha, config) {
            (Some(alpha), _) => {
                let &[alpha] = &*alpha.values() else { bail!("its alpha for `{name}` is not one number") };
                update.rank().map_or(1.0, |rank| alpha / rank as f32)
            }
            (None, Some(config)) => config.scale(name, update.rank())?,
            (None, None) => 1.0,
        };
        ensure!(scale.is_finite(), "its settings give `{name}` the scale {scale}");
        Ok(scale)
    }

    fn take_update(&mut self) -> Result<Update> {
        Ok(match self.parts.keys().next() {
            Some(Part::Lora(_)) => Update::Plain(Matrix::Product(self.take_product(Part::Lora)?)),
            Some(Part::Loha(..)) => Update::Hadamard {
                first: self.take_product(|factor| Part::Loha(Side::First, factor))?,
                second: self.take_product(|factor| Part::Loha(Side::Second, factor))?,
            },
            Some(Part::Lokr(..)) => Update::Kronecker {
                first: self.take_matrix(|factor| Part::Lokr(Side::First, factor))?,
                second: self.take_matrix(|factor| Part::Lokr(Side::Second, factor))?,
            },
            _ => match self.parts.remove(&Part::Diff) {
                Some(difference) => Update::Plain(Matrix::Whole(difference)),
                None => bail!("it has a scale for `{}`, but no factors; fetch or save it again", self.name),
            },
        })
    }

    fn take_matrix(&mut self, part: impl Fn(Factor) -> Part) -> Result<Matrix> {
        match self.parts.remove(&part(Factor::Whole)) {
            Some(whole) => Ok(Matrix::Whole(whole)),
            None => self.take_product(part).map(Matrix::Product),
        }
    }

    fn take_product(&mut self, part: impl Fn(Factor) -> Part) -> Result<Box<Product>> {
        let name = &self.name;
        let mut take = |factor| self.parts.remove(&part(factor));
        let Some((up, down)) = take(Factor::Up).zip(take(Factor::Down)) else {
            bail!("it has only one of two factors for `{name}`; fetch or save it again")
        };
        let core = take(Factor::Core);
        // In a LoCon all three are convolutions. The other methods put the rank first on both sides of a core.
        let is_up_transposed = core.is_some() && part(Factor::Up) != Part::Lora(Factor::Up);
        let product = Product { up, is_up_transposed, core, down };
        let rank = product.rank();
        ensure!(rank <= HIGHEST_RANK, "`{name}` has the rank {rank}, and at most {HIGHEST_RANK} is supported");
        Ok(product.into())
    }

    fn take_magnitudes(&mut self, shape: &[usize]) -> Result<Option<Magnitudes>> {
        let of_outputs = self.parts.remove(&Part::OutputMagnitudes);
        let may_be_of_inputs = of_outputs.is_none();
        let Some(values) = of_outputs.or_else(|| self.parts.remove(&Part::DoraScale)) else { return Ok(None) };
        let is_row = values.shape().len() > 1 && values.shape()[0] == 1;
        let channels = if may_be_of_inputs && is_row && shape.get(1) == Some(&values.len()) {
            Channels::Inputs
        } else {
            Channels::Outputs
        };
        ensure!(
            channels == Channels::Inputs || shape.first() == Some(&values.len()),
            "its magnitudes for `{}` are of shape {:?}, but the model's tensor is {shape:?}; use the model that it was trained on",
            self.name,
            values.shape()
        );
        Ok(Some(Magnitudes::new(values, channels)))
    }
}
