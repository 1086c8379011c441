//! The images of one output file, as they arrive.

use std::io::Write;

use anyhow::Result;
use ndarray::{Array4, ArrayView3, Axis};
use ndarray_npy::{WriteNpyError, WriteNpyExt};

use crate::provenance::Provenance;
use fewstep::picture::Grid;

pub struct Sheet {
    count: usize,
    contents: Contents,
}

enum Contents {
    Grid(Grid, Provenance),
    Array(Array4<f32>),
}

impl Sheet {
    pub fn grid(count: usize, shape: [usize; 3], enlargement: usize, provenance: Provenance) -> Self {
        Self { count, contents: Contents::Grid(Grid::new(count, shape, enlargement), provenance) }
    }

    pub fn array(count: usize, [channels, height, width]: [usize; 3]) -> Self {
        Self { count, contents: Contents::Array(Array4::zeros((count, channels, height, width))) }
    }

    /// Takes the request's image of this number. If that fills the sheet, returns the number of its first.
    pub fn place(&mut self, number: usize, image: ArrayView3<f32>) -> Option<usize> {
        let place = number % self.count;
        match &mut self.contents {
            Contents::Grid(grid, _) => grid.place(place, image),
            Contents::Array(images) => images.index_axis_mut(Axis(0), place).assign(&image),
        }
        (place + 1 == self.count).then_some(number - place)
    }

    /// `seed` is that of the first image.
    pub fn write(&self, seed: u64, file: &mut dyn Write) -> Result<()> {
        match &self.contents {
            Contents::Grid(grid, provenance) => grid.write_png(file, &provenance.texts(seed, self.count)?),
            Contents::Array(images) => images.write_npy(file).map_err(|error| match error {
                WriteNpyError::Io(error) => error.into(),
                other => other.into(),
            }),
        }
    }
}
