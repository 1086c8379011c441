//! What one adapter does to one tensor of a model.

use std::sync::OnceLock;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis, Zip, s};

use super::matrix::{LowRank, Matrix, Product};
use crate::tensor::MappedTensor;

/// A LoHa of rank r is a LoRA of rank r². Above this, evaluating it as one costs too much.
const HIGHEST_EXPANDED_RANK: usize = 64;

/// The matrix that is added to the weights.
pub enum Update {
    /// A LoRA or LoCon, or a whole difference.
    Plain(Matrix),
    /// LoHa, which multiplies two matrices element by element (Hyeon-Woo et al. 2022).
    Hadamard { first: Box<Product>, second: Box<Product> },
    /// LoKr (Yeh et al. 2024).
    Kronecker { first: Matrix, second: Matrix },
}

impl Update {
    /// The rank that its alpha is divided by, if it has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Plain(matrix) => matrix.rank(),
            Self::Hadamard { first, .. } => Some(first.rank()),
            Self::Kronecker { first, second } => first.rank().or(second.rank()),
        }
    }

    /// Its rows and columns, if its parts fit each other.
    pub fn size(&self) -> Option<[usize; 2]> {
        match self {
            Self::Plain(matrix) => matrix.size(),
            Self::Hadamard { first, second } => first.size().filter(|&size| second.size() == Some(size)),
            Self::Kronecker { first, second } => {
                let [first_rows, first_columns] = first.size()?;
                let [second_rows, second_columns] = second.size()?;
                Some([first_rows.checked_mul(second_rows)?, first_columns.checked_mul(second_columns)?])
            }
        }
    }

    fn add_to(&self, weights: &mut ArrayViewMut2<f32>, scale: f32) {
        match self {
            // Tables from before 0.6.0 are found by the hash of these very bits.
            Self::Plain(Matrix::Product(product)) => {
                let LowRank { up, down } = product.read();
                general_mat_mul(scale, &up, &down, 1.0, weights);
            }
            Self::Plain(whole) => weights.scaled_add(scale, &whole.read()),
            Self::Hadamard { first, second } => add_hadamard(weights, scale, &first.read(), &second.read()),
            Self::Kronecker { first, second } => add_kronecker(weights, scale, &first.read(), &second.read()),
        }
    }

    /// Its factors, if it has a low rank.
    fn low_rank(&self) -> Option<LowRank> {
        match self {
            Self::Plain(Matrix::Product(product)) => Some(product.read()),
            Self::Hadamard { first, second } => {
                (first.rank() * second.rank() <= HIGHEST_EXPANDED_RANK).then(|| expand_hadamard(first, second))
            }
            _ => None,
        }
    }
}

/// It goes through a few rows at a time, so that the two matrices stay in the cache.
fn add_hadamard(weights: &mut ArrayViewMut2<f32>, scale: f32, first: &LowRank, second: &LowRank) {
    const ROWS_AT_ONCE: usize = 64;
    for (index, rows) in weights.axis_chunks_iter_mut(Axis(0), ROWS_AT_ONCE).enumerate() {
        let range = s![index * ROWS_AT_ONCE..index * ROWS_AT_ONCE + rows.nrows(), ..];
        let of_first = first.up.slice(range).dot(&first.down);
        let of_second = second.up.slice(range).dot(&second.down);
        Zip::from(rows)
            .and(&of_first)
            .and(&of_second)
            .for_each(|weight, first, second| *weight += scale * first * second);
    }
}

/// The product has a block for each element of `first`, which is that element times `second`.
fn add_kronecker(weights: &mut ArrayViewMut2<f32>, scale: f32, first: &Array2<f32>, second: &Array2<f32>) {
    Zip::from(weights.exact_chunks_mut(second.dim()))
        .and(first)
        .for_each(|mut block, element| block.scaled_add(scale * element, second));
}

/// The product has a component for each pair of components of the two matrices.
fn expand_hadamard(first: &Product, second: &Product) -> LowRank {
    let row_products = |left: ArrayView2<f32>, right: ArrayView2<f32>| {
        let mut products = Array2::zeros((left.nrows() * right.nrows(), left.ncols()));
        for (mut rows, left_row) in products.axis_chunks_iter_mut(Axis(0), right.nrows()).zip(left.rows()) {
            rows.assign(&(&right * &left_row));
        }
        products
    };
    let first = first.read();
    let second = second.read();
    LowRank {
        up: row_products(first.up.t(), second.up.t()).reversed_axes(),
        down: row_products(first.down.view(), second.down.view()),
    }
}

/// DoRA (Liu et al. 2024) gives each channel of the updated weights a learnt norm.
pub struct Magnitudes {
    values: MappedTensor,
    channels: Channels,
    /// Each magnitude over the norm that it replaces. No strength changes these, and they take long to compute.
    ratios: OnceLock<Array1<f32>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Channels {
    Outputs,
    Inputs,
}

impl Magnitudes {
    /// There is one of `values` for each of these channels of the weights.
    pub fn new(values: MappedTensor, channels: Channels) -> Self {
        Self { values, channels, ratios: OnceLock::new() }
    }

    fn ratios_for(&self, updated: &Array2<f32>) -> Array1<f32> {
        let square = |weight: &f32| f64::from(*weight).powi(2);
        let squared_norms: Vec<f64> = match self.channels {
            Channels::Outputs => updated.rows().into_iter().map(|row| row.iter().map(square).sum()).collect(),
            Channels::Inputs => {
                let of_columns = updated.fold_axis(Axis(0), 0.0, |sum, weight| sum + square(weight)).to_vec();
                of_columns.chunks(updated.ncols() / self.values.len()).map(|taps| taps.iter().sum()).collect()
            }
        };
        let magnitudes = self.values.values();
        let ratio = |(magnitude, squared): (&f32, f64)| magnitude / (squared.sqrt() as f32 + f32::EPSILON);
        magnitudes.iter().zip(squared_norms).map(ratio).collect()
    }
}

/// The weights W become W + `scale` · `update`, which is then given the `magnitudes`. At a strength other than 1, they
/// lie on the line from W through that.
pub struct Delta {
    pub update: Update,
    pub scale: f32,
    pub magnitudes: Option<Magnitudes>,
    /// The rows and columns of the weights, which are the update's too.
    pub size: [usize; 2],
}

/// A change to weights W that is `diag(own_share) · W + up · down`.
pub struct LowRankDelta {
    pub factors: LowRank,
    /// Only DoRA has one.
    pub own_share: Option<Array1<f32>>,
}

impl Delta {
    /// Adds its change to `weights`. The change is that of the `base` weights, whatever else has been added since.
    pub fn add_to(&self, weights: &mut [f32], base: &MappedTensor, strength: f32) {
        let mut weights = ArrayViewMut2::from_shape(self.size, weights).expect("the delta was made for this tensor");
        let Some(magnitudes) = &self.magnitudes else { return self.update.add_to(&mut weights, strength * self.scale) };
        let updated = self.updated(base);
        let ratios = magnitudes.ratios.get_or_init(|| magnitudes.ratios_for(&updated));
        let ratios = match magnitudes.channels {
            Channels::Outputs => ratios.clone().insert_axis(Axis(1)),
            Channels::Inputs => {
                let taps = updated.ncols() / ratios.len();
                Array2::from_shape_fn((1, updated.ncols()), |(_, column)| ratios[column / taps])
            }
        };
        Zip::from(weights)
            .and(&updated)
            .and(&self.read_base(base))
            .and_broadcast(&ratios)
            .for_each(|weight, updated, base, ratio| *weight += strength * (ratio * updated - base));
    }

    /// Its change in factors, if it has a low rank. Only DoRA needs the `base` weights for that.
    pub fn low_rank(&self, base: Option<&MappedTensor>, strength: f32) -> Option<LowRankDelta> {
        let mut factors = self.update.low_rank()?;
        factors.up *= strength * self.scale;
        let Some(magnitudes) = &self.magnitudes else { return Some(LowRankDelta { factors, own_share: None }) };
        let base = base.filter(|_| magnitudes.channels == Channels::Outputs)?;
        let ratios = magnitudes.ratios.get_or_init(|| magnitudes.ratios_for(&self.updated(base)));
        factors.up *= &ratios.view().insert_axis(Axis(1));
        Some(LowRankDelta { factors, own_share: Some((ratios - 1.0) * strength) })
    }

    fn read_base(&self, base: &MappedTensor) -> Array2<f32> {
        Array2::from_shape_vec(self.size, base.values().into_owned()).expect("the delta was made for this tensor")
    }

    /// The weights before they are given the magnitudes.
    fn updated(&self, base: &MappedTensor) -> Array2<f32> {
        let mut weights = self.read_base(base);
        self.update.add_to(&mut weights.view_mut(), self.scale);
        weights
    }
}
