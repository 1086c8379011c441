//! The size of the images that follow a photo.

/// The most pixels along either side of an image.
pub const LONGEST_SIDE: usize = 4096;

/// An image's size in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub struct ImageSize {
    pub width: usize,
    pub height: usize,
}

/// What decides the size of images that keep a photo's aspect ratio.
#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    /// The pixels in an image of the model's own size.
    pub area: usize,
    /// A side that is chosen here is a multiple of this, such as an autoencoder's factor.
    pub multiple: usize,
    /// The width, if the user has chosen it.
    pub width: Option<usize>,
    /// The height, likewise.
    pub height: Option<usize>,
}

impl Sizing {
    /// The size for a photo of this [`Photo::size`](super::Photo::size). A side that the user has chosen is kept as
    /// it is. With neither chosen, the image has about the model's own area, or less where a side would otherwise
    /// pass [`LONGEST_SIDE`].
    pub fn for_photo(&self, [photo_width, photo_height]: [u32; 2]) -> ImageSize {
        let aspect = f64::from(photo_width) / f64::from(photo_height);
        match (self.width, self.height) {
            (Some(width), Some(height)) => ImageSize { width, height },
            (Some(width), None) => ImageSize { width, height: self.rounded(width as f64 / aspect) },
            (None, Some(height)) => ImageSize { width: self.rounded(height as f64 * aspect), height },
            (None, None) => {
                let widest = LONGEST_SIDE as f64 * aspect.min(1.0);
                let width = (self.area as f64 * aspect).sqrt().min(widest);
                ImageSize { width: self.rounded(width), height: self.rounded(width / aspect) }
            }
        }
    }

    /// The nearest multiple that an image's side can be.
    fn rounded(&self, side: f64) -> usize {
        let multiple = self.multiple.clamp(1, LONGEST_SIDE);
        let count = (side / multiple as f64).round() as usize;
        count.clamp(1, LONGEST_SIDE / multiple) * multiple
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: Sizing = Sizing { area: 512 * 512, multiple: 8, width: None, height: None };

    #[test]
    fn the_size_follows_the_photo_within_the_limits() {
        let cases = [
            (OPEN, [3000, 3000], [512, 512]),
            (OPEN, [6000, 4000], [624, 416]),
            (OPEN, [90, 160], [384, 680]),
            (OPEN, [25_600, 100], [4096, 16]),
            (OPEN, [1, 60_000], [8, 4096]),
            (Sizing { width: Some(801), ..OPEN }, [5000, 3000], [801, 480]),
            (Sizing { height: Some(512), ..OPEN }, [20_000, 1000], [4096, 512]),
            (Sizing { width: Some(7), height: Some(9), ..OPEN }, [100, 50], [7, 9]),
        ];
        for (sizing, photo, [width, height]) in cases {
            assert_eq!(sizing.for_photo(photo), ImageSize { width, height }, "{photo:?}");
        }
    }
}
