//! The images of one output file, as they arrive.

use std::io::Write;

use anyhow::Result;
use ndarray::{Array4, ArrayView3, Axis};
use ndarray_npy::{WriteNpyError, WriteNpyExt};

use crate::provenance::Provenance;
use fewstep::picture::{Encoding, Grid};

pub struct Sheet<'a> {
    count: usize,
    contents: Contents<'a>,
}

enum Contents<'a> {
    Picture { grid: Grid, encoding: &'a Encoding, provenance: Box<Provenance> },
    Array(Array4<f32>),
}

impl<'a> Sheet<'a> {
    /// Refuses a picture of `count` images that could not be written once they are made.
    pub fn picture(count: usize, grid: Grid, encoding: &'a Encoding, provenance: Provenance) -> Result<Self> {
        // No seed takes more room than the largest.
        grid.check(encoding, Some(&provenance.metadata(u64::MAX, count)?))?;
        Ok(Self { count, contents: Contents::Picture { grid, encoding, provenance: provenance.into() } })
    }

    pub fn array(count: usize, [channels, height, width]: [usize; 3]) -> Self {
        Self { count, contents: Contents::Array(Array4::zeros((count, channels, height, width))) }
    }

    /// Takes the request's image of this number. If that fills the sheet, returns the number of its first.
    pub fn place(&mut self, number: usize, image: ArrayView3<f32>) -> Option<usize> {
        let place = number % self.count;
        match &mut self.contents {
            Contents::Picture { grid, .. } => grid.place(place, image),
            Contents::Array(images) => images.index_axis_mut(Axis(0), place).assign(&image),
        }
        (place + 1 == self.count).then_some(number - place)
    }

    /// `seed` is that of the first image.
    pub fn write(&self, seed: u64, file: &mut dyn Write) -> Result<()> {
        match &self.contents {
            Contents::Picture { grid, encoding, provenance } => {
                grid.write(file, encoding, Some(&provenance.metadata(seed, self.count)?))
            }
            Contents::Array(images) => images.write_npy(file).map_err(|error| match error {
                WriteNpyError::Io(error) => error.into(),
                other => other.into(),
            }),
        }
    }
}
