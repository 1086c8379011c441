//! Reducing a picture to a few colours, for e-ink and pixel art.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result};
use image::imageops::{self, ColorMap};
use image::{Pixel, Rgb, RgbImage, Rgba};
use ndarray::{Array2, ArrayView2, ArrayView3, Axis};

use crate::error::{Field, require};
use crate::picture::grid::{Grid, Indexed};
use crate::picture::read::{Decoding, Photo};

const FEWEST_COLOURS: usize = 2;
const MOST_COLOURS: usize = 256;

/// The colours that a picture is reduced to. The same pixels always give the same result.
#[derive(Clone, Debug)]
pub struct Palette {
    colours: Colours,
    dithers: bool,
}

#[derive(Clone, Debug)]
enum Colours {
    /// At most this many, chosen for each picture.
    Adaptive(usize),
    Fixed(Vec<[u8; 3]>),
}

impl Palette {
    /// At most `count` colours, from 2 to 256, which are chosen to suit each picture.
    pub fn adaptive(count: usize) -> Result<Self> {
        require!(
            (FEWEST_COLOURS..=MOST_COLOURS).contains(&count),
            Field::Palette,
            " is {count}, but must be from {FEWEST_COLOURS} to {MOST_COLOURS} colours, or a picture of them"
        );
        Ok(Self { colours: Colours::Adaptive(count), dithers: false })
    }

    /// Exactly these 2 to 256 colours. An indexed picture numbers them in this order.
    pub fn fixed(colours: Vec<[u8; 3]>) -> Result<Self> {
        let count = colours.len();
        require!(
            (FEWEST_COLOURS..=MOST_COLOURS).contains(&count),
            Field::Palette,
            " needs from {FEWEST_COLOURS} to {MOST_COLOURS} colours, but has {count}"
        );
        Ok(Self { colours: Colours::Fixed(colours), dithers: false })
    }

    /// The colours of a picture's visible pixels, in the order in which they first appear. Its colour profile is not
    /// applied, since a display's driver looks for the very numbers.
    pub fn open(picture: impl AsRef<Path>) -> Result<Self> {
        let path = picture.as_ref();
        let photo = Photo::open_as(path, Decoding::Raw)?;
        let mut seen = HashSet::new();
        let visible = photo.stored_pixels().filter(is_visible).map(|pixel| pixel.to_rgb().0);
        let colours: Vec<[u8; 3]> = visible.filter(|&colour| seen.insert(colour)).take(MOST_COLOURS + 1).collect();
        require!(
            colours.len() <= MOST_COLOURS,
            Field::Palette,
            " is ",
            path.display(),
            ", which has more than {MOST_COLOURS} colours; save only the palette's own as a PNG, or give a number"
        );
        Self::fixed(colours).with_context(|| format!("cannot use the colours of {}", path.display()))
    }

    /// Whether each pixel's error is spread over its neighbours (Floyd and Steinberg 1976), so that a mix of the
    /// colours stands for those between them. Otherwise each pixel takes the nearest.
    #[must_use]
    pub fn with_dithering(self, dithers: bool) -> Self {
        Self { dithers, ..self }
    }

    /// The palette with the colours that it has for this grid, so that other grids get the same ones.
    pub fn fixed_for(&self, grid: &Grid) -> Result<Self> {
        Ok(Self { colours: Colours::Fixed(self.colours_for(grid)?), dithers: self.dithers })
    }

    pub(super) fn check(&self, grid: &Grid) -> Result<()> {
        let is_full = matches!(&self.colours, Colours::Fixed(colours) if colours.len() == MOST_COLOURS);
        require!(
            !(is_full && grid.has_alpha()),
            Field::Palette,
            " has {MOST_COLOURS} colours, which leaves no place for the images' transparency; leave one out"
        );
        Ok(())
    }

    /// The grid in these colours, before it is enlarged. Transparency becomes all or nothing, and takes one more
    /// place in the palette.
    pub fn apply(&self, grid: &Grid) -> Result<Indexed> {
        self.check(grid)?;
        let mut colours = self.colours_for(grid)?;
        let nearest = NearestColour(&colours);
        let pixels = rgba_pixels(grid.pixels())?;
        // The places that no image fills are black.
        let mut indices = Array2::from_elem(pixels.dim(), nearest.index_of(&Rgb([0; 3])) as u8);
        // Each image is dithered by itself, so that its errors do not run into its neighbours.
        for place in grid.places() {
            indices.slice_mut(place).assign(&self.index_image(pixels.slice(place), &nearest)?);
        }
        let transparent = grid.has_alpha().then_some(colours.len() as u8);
        if let Some(transparent) = transparent {
            colours.push([0; 3]);
            indices.zip_mut_with(&pixels, |index, pixel| *index = if is_visible(pixel) { *index } else { transparent });
        }
        Ok(Indexed { colours, transparent, indices: indices.into_iter().collect() })
    }

    fn colours_for(&self, grid: &Grid) -> Result<Vec<[u8; 3]>> {
        let count = match &self.colours {
            Colours::Fixed(colours) => return Ok(colours.clone()),
            Colours::Adaptive(count) if grid.has_alpha() => (*count).min(MOST_COLOURS - 1),
            Colours::Adaptive(count) => *count,
        };
        let pixels = rgba_pixels(grid.pixels())?;
        let visible = grid.places().flat_map(|place| pixels.slice(place).into_iter()).filter(|pixel| is_visible(pixel));
        let opaque: Vec<[u8; 4]> = visible.map(|pixel| pixel.to_rgb().to_rgba().0).collect();
        if opaque.is_empty() {
            return Ok(vec![[0; 3]]);
        }
        let mut options = quantizr::Options::default();
        options.set_max_colors(count.try_into()?)?;
        let one_row = quantizr::Image::new(opaque.as_flattened(), opaque.len(), 1)?;
        let quantised = quantizr::QuantizeResult::quantize(&one_row, &options);
        let palette = quantised.get_palette();
        let entries = &palette.entries[..palette.count as usize];
        let mut colours: Vec<[u8; 3]> = entries.iter().map(|entry| [entry.r, entry.g, entry.b]).collect();
        colours.sort_by_key(|&colour| (Rgb(colour).to_luma().0, colour));
        colours.dedup();
        Ok(colours)
    }

    fn index_image(&self, pixels: ArrayView2<Rgba<u8>>, nearest: &NearestColour) -> Result<Array2<u8>> {
        // Greys are matched by brightness. By distance, blue would count as much as green.
        let is_grey = nearest.0.iter().all(|[red, green, blue]| red == green && green == blue);
        let levels =
            pixels.iter().flat_map(|pixel| if is_grey { pixel.to_luma().to_rgb().0 } else { pixel.to_rgb().0 });
        // The ditherer needs two columns, so a single one is handed over as a row.
        let width = if pixels.ncols() == 1 { pixels.len() } else { pixels.ncols() };
        let mut image = RgbImage::from_raw(width.try_into()?, (pixels.len() / width).try_into()?, levels.collect())
            .context("the image has fewer pixels than its size")?;
        if self.dithers && width > 1 {
            imageops::dither(&mut image, nearest);
        }
        Ok(Array2::from_shape_vec(pixels.dim(), imageops::index_colors(&image, nearest).into_raw())?)
    }
}

fn is_visible(pixel: &Rgba<u8>) -> bool {
    pixel.alpha() > u8::MAX / 2
}

fn rgba_pixels(levels: ArrayView3<u8>) -> Result<Array2<Rgba<u8>>> {
    let channels = levels.len_of(Axis(2));
    require!((1..=4).contains(&channels), "the images have {channels} channels, which are no colours");
    Ok(levels.map_axis(Axis(2), |pixel| Rgba(Grid::rgba(pixel))))
}

/// Maps a colour to the nearest of these, by distance in sRGB.
struct NearestColour<'a>(&'a [[u8; 3]]);

impl ColorMap for NearestColour<'_> {
    type Color = Rgb<u8>;

    fn index_of(&self, colour: &Rgb<u8>) -> usize {
        let distance = |entry: [u8; 3]| -> u32 {
            entry.into_iter().zip(colour.0).map(|(own, other)| u32::from(own.abs_diff(other)).pow(2)).sum()
        };
        (0..self.0.len()).min_by_key(|&index| distance(self.0[index])).unwrap_or(0)
    }

    fn map_color(&self, colour: &mut Rgb<u8>) {
        *colour = Rgb(self.0[self.index_of(colour)]);
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array3;

    use super::*;

    #[test]
    fn images_of_one_row_one_column_or_one_pixel_are_dithered() {
        let palette = Palette::fixed(vec![[0; 3], [255; 3]]).unwrap().with_dithering(true);
        for (height, width, white) in [(1, 1, 1), (1, 8, 4), (8, 1, 4)] {
            let mut grid = Grid::new(1, [1, height, width], 1);
            grid.place(0, Array3::zeros((1, height, width)).view());
            assert_eq!(palette.apply(&grid).unwrap().indices.iter().sum::<u8>(), white);
        }
    }

    #[test]
    fn a_clear_image_has_only_the_transparent_colour() {
        let indexed = Palette::adaptive(256).unwrap().apply(&Grid::new(1, [4, 2, 2], 1)).unwrap();
        assert_eq!(indexed.indices, [indexed.transparent.unwrap(); 4]);
    }
}
