//! The constants that operators read, and where they lie once they are packed.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::embedding_table::EmbeddingTable;
use super::operand::MapId;
use crate::kernels::{Algorithm, Filters, Layout, padded};
use crate::tensor::TensorMap;

/// A constant of the graph, as the kernels want it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weight {
    pub constant: Constant,
    pub form: Form,
    /// A layer that is multiplied into it as it is packed.
    pub projection: Option<Box<Projection>>,
    /// Where it lies among the packed weights, once they are laid out for a CPU.
    #[serde(skip)]
    words: OnceLock<Range<usize>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Constant {
    /// The name of a tensor in the bundle's weights.
    Stored(String),
    Inline(Vec<f32>),
}

/// How a weight is packed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Filters(Filters),
    /// A value for each channel of concatenated maps with these channel counts, each padded.
    Channels(Vec<usize>),
    Table(EmbeddingTable),
}

/// The weights of a linear layer with as many outputs as inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Projection {
    pub constant: Constant,
    /// Whether they are `[inputs][outputs]`.
    pub transposed: bool,
}

/// One value for each padded channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ByChannel {
    Weight(Weight),
    /// A map of one pixel, which is computed at run time.
    Map(MapId),
}

impl Weight {
    pub fn new(constant: Constant, form: Form) -> Self {
        Self { constant, form, projection: None, words: OnceLock::new() }
    }

    pub fn words(&self) -> Range<usize> {
        self.words.get().cloned().unwrap_or_default()
    }

    pub fn with_projection(&self, projection: Projection) -> Self {
        Self { projection: Some(projection.into()), ..self.clone() }
    }

    /// All that decides its packed bytes. Compact filters are the same for every algorithm.
    pub fn identity(&self) -> Self {
        let mut weight = self.clone();
        if let Form::Filters(filters @ Filters { compact: Some(_), .. }) = &mut weight.form {
            filters.algorithm = Algorithm::Direct;
        }
        weight
    }

    /// Its name, if it is in the bundle's weights.
    pub fn name(&self) -> Option<&str> {
        if let Constant::Stored(name) = &self.constant { Some(name) } else { None }
    }

    pub fn filters(&self) -> Option<&Filters> {
        if let Form::Filters(filters) = &self.form { Some(filters) } else { None }
    }
}

impl Constant {
    pub fn values<'a>(&'a self, stored: &'a TensorMap) -> Cow<'a, [f32]> {
        match self {
            Self::Stored(name) => stored.values(name),
            Self::Inline(values) => values.into(),
        }
    }
}

impl Form {
    pub fn packed_len(&self, layout: Layout) -> usize {
        match self {
            Self::Filters(filters) => filters.packed_len(layout),
            Self::Channels(counts) => counts.iter().copied().map(padded).sum(),
            Self::Table(table) => table.rows * table.row_len(),
        }
    }
}

impl ByChannel {
    pub fn map(&self) -> Option<MapId> {
        if let Self::Map(map) = self { Some(*map) } else { None }
    }

    pub fn weight(&self) -> Option<&Weight> {
        if let Self::Weight(weight) = self { Some(weight) } else { None }
    }
}

/// Gives the weights their places, one after another, and returns the words that they take.
pub fn lay_out<'a>(weights: impl Iterator<Item = &'a Weight>, layout: Layout) -> usize {
    let mut start = 0;
    for weight in weights {
        let words = weight.words.get_or_init(|| start..start + weight.form.packed_len(layout));
        start = padded(words.end);
    }
    start
}

/// Packs a [`Form::Channels`]. There is one of `values` for each channel, or for each equal group of channels.
pub fn pack_channels(values: &[f32], counts: &[usize], mut words: &mut [f32]) {
    let group_size = counts.iter().sum::<usize>() / values.len().max(1);
    let mut channels = values.iter().flat_map(|&value| std::iter::repeat_n(value, group_size));
    words.fill(0.0);
    for &count in counts {
        let (map_words, rest) = words.split_at_mut(padded(count));
        map_words[..count].iter_mut().zip(&mut channels).for_each(|(word, value)| *word = value);
        words = rest;
    }
}
