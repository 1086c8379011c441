//! The denoising as a GIF: the network's estimate after each step, and then the images.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use gif::{DisposalMethod, Encoder, Frame, Repeat};
use ndarray::{Array3, ArrayView3};

use crate::Preview;
use crate::bundle::files;
use crate::error::require;
use crate::pipeline::Pipeline;
use crate::pipeline::picture::Grid;

/// With more steps, some are left out.
const MOST_FRAMES: usize = 50;
const MOST_PIXELS: usize = 1 << 26;
/// Hundredths of a second for all the estimates, and for the finished images.
const DURATIONS: [u16; 2] = [300, 200];

pub struct Animation<'a> {
    path: &'a Path,
    /// Each shown step's estimates.
    frames: BTreeMap<usize, Vec<Array3<f32>>>,
}

impl<'a> Animation<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        let is_gif = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gif")) && !path.is_dir();
        require!(is_gif, "--animation is {}, but must be a file that ends in .gif", path.display());
        files::partial_file(files::parent(path)).with_context(|| files::cannot_write(path))?;
        Ok(Self { path, frames: BTreeMap::new() })
    }

    /// Refuses `count` images of so many pixels, before any is made.
    pub fn check(&self, count: usize, steps: usize, pixels: usize) -> Result<()> {
        let fits = count.saturating_mul(pixels).saturating_mul(steps.min(MOST_FRAMES)) <= MOST_PIXELS;
        require!(
            fits,
            "--animation would have more than {MOST_PIXELS} pixels in its frames; lower --batch-count or --enlarge"
        );
        Ok(())
    }

    pub fn record(&mut self, preview: &Preview) {
        if (preview.step - 1).is_multiple_of(preview.steps.div_ceil(MOST_FRAMES)) {
            self.frames.entry(preview.step).or_default().push(preview.estimate.clone());
        }
    }

    pub fn write(self, model: &mut Pipeline, finished: &[Array3<f32>], enlargement: usize) -> Result<&'a Path> {
        let (shape, mut grid) = (model.shape(), Grid::new(finished.len(), model.shape(), enlargement));
        let frame = |grid: &Grid, delay: u16| {
            grid.to_gif_frame().map(|frame| Frame { delay, dispose: DisposalMethod::Background, ..frame })
        };
        finished.iter().enumerate().for_each(|(number, image)| grid.place(number, image.view()));
        let last = frame(&grid, DURATIONS[1])?;
        let mut encoder = Encoder::new(Vec::new(), last.width, last.height, &[])?;
        encoder.set_repeat(Repeat::Infinite)?;
        for estimates in self.frames.values() {
            for (number, estimate) in estimates.iter().enumerate() {
                grid.place(
                    number,
                    ArrayView3::from_shape(shape, &model.decode(estimate.as_slice().unwrap_or_default())?)?,
                );
            }
            encoder.write_frame(&frame(&grid, DURATIONS[0] / self.frames.len() as u16)?)?;
        }
        encoder.write_frame(&last)?;
        let bytes = encoder.into_inner()?;
        files::write_whole(self.path, |file| Ok(file.write_all(&bytes)?)).map(|()| self.path)
    }
}
