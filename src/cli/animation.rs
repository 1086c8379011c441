//! The denoising as a GIF: the network's estimate after each step, and then the images.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use fewstep::picture::{Grid, Palette};
use fewstep::{Preview, Session};
use gif::{DisposalMethod, Encoder, Frame, Repeat};
use ndarray::{Array3, ArrayView3};

use crate::flags::require;
use crate::layout::FileLayout;
use crate::output;

/// With more steps, some are left out.
const MOST_FRAMES: usize = 50;
const MOST_PIXELS: usize = 1 << 26;
/// In hundredths of a second: for all the estimates together, and for the finished images.
const ESTIMATES_DURATION: u16 = 300;
const FINISHED_DURATION: u16 = 200;

pub struct Animation<'a> {
    path: &'a Path,
    /// Each shown step's estimates.
    frames: BTreeMap<usize, Vec<Array3<f32>>>,
    finished: Vec<Array3<f32>>,
}

impl<'a> Animation<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        let is_gif = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gif"))
            && !output::names_folder(path);
        require!(is_gif, "--animation is {}, but must be a file that ends in .gif", path.display());
        output::check_writable(path)?;
        Ok(Self { path, frames: BTreeMap::new(), finished: Vec::new() })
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

    pub fn record(&mut self, preview: Preview) {
        if (preview.step - 1).is_multiple_of(preview.steps.div_ceil(MOST_FRAMES)) {
            self.frames.entry(preview.step).or_default().push(preview.estimate);
        }
    }

    pub fn record_finished(&mut self, image: ArrayView3<f32>) {
        self.finished.push(image.to_owned());
    }

    pub fn write(self, session: &mut Session, shape: [usize; 3], layout: &FileLayout) -> Result<&'a Path> {
        let mut grid = Grid::new(self.finished.len(), shape, layout.enlargement);
        for (number, image) in self.finished.iter().enumerate() {
            grid.place(number, image.view());
        }
        // All the frames have the finished picture's colours.
        let palette = layout.palette().map(|palette| palette.fixed_for(&grid)).transpose()?;
        let last = frame(&grid, palette.as_ref(), FINISHED_DURATION)?;
        let mut encoder = Encoder::new(Vec::new(), last.width, last.height, &[])?;
        encoder.set_repeat(Repeat::Infinite)?;
        for estimates in self.frames.values() {
            for (number, estimate) in estimates.iter().enumerate() {
                grid.place(number, session.decode(estimate.view())?.view());
            }
            encoder.write_frame(&frame(&grid, palette.as_ref(), ESTIMATES_DURATION / self.frames.len() as u16)?)?;
        }
        encoder.write_frame(&last)?;
        let bytes = encoder.into_inner()?;
        output::write_whole(self.path, |file| Ok(file.write_all(&bytes)?))?;
        Ok(self.path)
    }
}

/// The colours are chosen before the grid is enlarged, which takes a fraction of the time.
fn frame(grid: &Grid, palette: Option<&Palette>, delay: u16) -> Result<Frame<'static>> {
    let (height, width, _) = grid.pixels().dim();
    let enlarged = |side: usize| {
        let too_large = "the animation would be wider or higher than a GIF can be; lower --batch-count or --enlarge";
        u16::try_from(side * grid.enlargement()).context(too_large)
    };
    let large_width = enlarged(width)?;
    let large_height = enlarged(height)?;
    let small = if let Some(palette) = palette {
        let indexed = palette.apply(grid)?;
        let colours = indexed.colours.as_flattened();
        Frame::from_palette_pixels(width as u16, height as u16, indexed.indices, colours, indexed.transparent)
    } else {
        let mut pixels: Vec<u8> = grid.pixels().rows().into_iter().flat_map(Grid::rgba).collect();
        // The palette is learnt from every so many pixels, of which it needs some thousands.
        let stride = (height * width / 10_000).clamp(1, 30) as i32;
        Frame::from_rgba_speed(width as u16, height as u16, &mut pixels, stride)
    };
    let mut indices = Vec::new();
    grid.write_enlarged(&small.buffer, &mut indices)?;
    let dispose = DisposalMethod::Background;
    Ok(Frame { width: large_width, height: large_height, buffer: indices.into(), delay, dispose, ..small })
}
