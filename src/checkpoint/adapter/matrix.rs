//! The matrices that an adapter's changes are made of.
//!
//! A layer's weights count as a matrix with a row for each output. A row holds the taps of one input after another.

use anyhow::Result;
use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2};

use crate::tensor::MappedTensor;

/// The two row-major factors of a change to a layer's `[outputs][inputs]` weights.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    /// `[rank][inputs]`.
    pub down: &'a [f32],
    /// `[outputs][rank]`.
    pub up: &'a [f32],
    pub rank: usize,
}

impl Factors<'_> {
    /// Adds `scale · up · down` to `weights`.
    pub fn merge_into(self, weights: &mut [f32], scale: f32) -> Result<()> {
        let outputs = self.up.len() / self.rank;
        let inputs = self.down.len() / self.rank;
        let up = ArrayView2::from_shape((outputs, self.rank), self.up)?;
        let down = ArrayView2::from_shape((self.rank, inputs), self.down)?;
        general_mat_mul(scale, &up, &down, 1.0, &mut ArrayViewMut2::from_shape((outputs, inputs), weights)?);
        Ok(())
    }
}

/// The matrix `up · down`.
pub struct LowRank {
    pub up: Array2<f32>,
    pub down: Array2<f32>,
}

/// The rows and columns of a tensor of this shape. `None` if it is empty.
pub fn size_of_shape(shape: &[usize]) -> Option<[usize; 2]> {
    let (&rows, rest) = shape.split_first()?;
    let size = [rows, rest.iter().product()];
    (!size.contains(&0)).then_some(size)
}

fn read(tensor: &MappedTensor) -> Array2<f32> {
    let size = size_of_shape(tensor.shape()).expect("a delta's tensors are not empty");
    Array2::from_shape_vec(size, tensor.values().into_owned()).expect("the size is the tensor's own")
}

/// A matrix of low rank, as its file holds it.
pub struct Product {
    pub up: MappedTensor,
    /// Whether `up` is `[rank][outputs]`.
    pub is_up_transposed: bool,
    /// The `[rank][rank][taps]` between the two, in a Tucker decomposition. `down` then has no taps.
    pub core: Option<MappedTensor>,
    pub down: MappedTensor,
}

impl Product {
    pub fn rank(&self) -> usize {
        self.down.shape().first().copied().unwrap_or(0)
    }

    /// Its rows and columns, if its factors fit each other.
    pub fn size(&self) -> Option<[usize; 2]> {
        let [rank, inputs] = size_of_shape(self.down.shape())?;
        let mut up_size = size_of_shape(self.up.shape())?;
        if self.is_up_transposed {
            up_size.reverse();
        }
        let [outputs, up_rank] = up_size;
        let taps = match self.core.as_ref().map(MappedTensor::shape) {
            None => 1,
            Some([rows, columns, kernel @ ..]) if [*rows, *columns] == [rank; 2] => kernel.iter().product(),
            Some(_) => return None,
        };
        (up_rank == rank).then_some([outputs, inputs.checked_mul(taps)?])
    }

    /// Its factors, with any core multiplied into `down`.
    pub fn read(&self) -> LowRank {
        let up = if self.is_up_transposed { read(&self.up).reversed_axes() } else { read(&self.up) };
        let down = read(&self.down);
        let Some(core) = self.core.as_ref().map(read) else { return LowRank { up, down } };
        let (rank, inputs) = down.dim();
        let taps = core.ncols() / rank;
        let mut filters = Array2::zeros((rank, inputs * taps));
        for tap in 0..taps {
            let of_tap = ndarray::s![.., tap..;taps];
            filters.slice_mut(of_tap).assign(&core.slice(of_tap).dot(&down));
        }
        LowRank { up, down: filters }
    }
}

pub enum Matrix {
    Whole(MappedTensor),
    Product(Box<Product>),
}

impl Matrix {
    pub fn rank(&self) -> Option<usize> {
        if let Self::Product(product) = self { Some(product.rank()) } else { None }
    }

    /// Its rows and columns, if its factors fit each other.
    pub fn size(&self) -> Option<[usize; 2]> {
        match self {
            Self::Whole(tensor) => size_of_shape(tensor.shape()),
            Self::Product(product) => product.size(),
        }
    }

    pub fn read(&self) -> Array2<f32> {
        match self {
            Self::Whole(tensor) => read(tensor),
            Self::Product(product) => {
                let LowRank { up, down } = product.read();
                up.dot(&down)
            }
        }
    }
}
