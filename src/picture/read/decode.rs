//! A picture file's pixels, within bounded memory.

use std::io::{BufRead, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader, Limits};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::png_colours;

const MOST_BYTES: u64 = 512 << 20;
/// A picture of more bytes than this is large. A camera's 20 megapixels are not.
const LARGE_BYTES: u64 = 64 << 20;
/// No PNG, JPEG or GIF that has data for all its pixels is compressed further.
const MOST_PIXELS_FOR_A_BYTE: u64 = 10_000;
/// A decoder may hold all the coefficients of a progressive JPEG, which take twice as much as the pixels.
const PEAK_OVER_DECODED: u64 = 3;

/// How a file's numbers become pixels.
#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    /// In sRGB, as a viewer shows it. A picture that is cut short is refused.
    AsSeen,
    /// The stored numbers, whatever the colour profile, and grey for what a JPEG lacks. Training runs of format 1
    /// began so, and resume only on the same pixels.
    Raw,
}

pub struct Decoded {
    pub pixels: DynamicImage,
    pub orientation: Orientation,
    /// Its ICC profile.
    pub profile: Option<Vec<u8>>,
    /// Whether its four channels are inks, each 255 where there is none.
    pub is_cmyk: bool,
}

/// Calls `before_large` before it takes the memory for a large picture.
pub fn read(path: &Path, decoding: Decoding, before_large: impl FnOnce()) -> Result<Decoded> {
    let file_len = path.metadata()?.len();
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    if reader.format() == Some(ImageFormat::Jpeg) && decoding == Decoding::AsSeen {
        return read_jpeg(reader.into_inner(), file_len, before_large);
    }
    let is_png = reader.format() == Some(ImageFormat::Png);
    let mut decoder = reader.into_decoder().context("it is not a whole PNG, JPEG, WebP, BMP or GIF")?;
    let (width, height) = decoder.dimensions();
    check_size(width, height, decoder.total_bytes(), file_len, before_large)?;
    // A GIF's frame may claim to be larger than its picture.
    let mut limits = Limits::default();
    limits.max_alloc = Some(decoder.total_bytes().max(LARGE_BYTES));
    decoder.set_limits(limits)?;
    let profile = match decoding {
        Decoding::AsSeen if is_png => png_colours::profile(path)?.or(decoder.icc_profile()?),
        Decoding::AsSeen => decoder.icc_profile()?,
        Decoding::Raw => None,
    };
    Ok(Decoded {
        orientation: decoder.orientation()?,
        profile,
        pixels: DynamicImage::from_decoder(decoder)?,
        is_cmyk: false,
    })
}

/// Uses the JPEG decoder directly, because `image` fills a JPEG that is cut short with grey, and turns CMYK
/// into RGB without its profile.
fn read_jpeg(file: impl BufRead + Seek, file_len: u64, before_large: impl FnOnce()) -> Result<Decoded> {
    let options = DecoderOptions::default().set_strict_mode(false).set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(file, options);
    // This makes an early end an error. The strict mode would also refuse the harmless faults of some cameras.
    decoder.set_incremental_mode(true);
    decoder.decode_headers().map_err(explain_jpeg_error)?;
    let profile = decoder.icc_profile();
    let colours = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => ColorSpace::Luma,
        Some(ColorSpace::CMYK | ColorSpace::YCCK) if profile.is_some() => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(options.jpeg_set_out_colorspace(colours));
    let info = decoder.info().context("it has no frame")?;
    let width = u32::from(info.width);
    let height = u32::from(info.height);
    let bytes = u64::from(width) * u64::from(height) * colours.num_components() as u64;
    check_size(width, height, bytes, file_len, before_large)?;
    let values = decoder.decode().map_err(explain_jpeg_error)?;
    let pixels = match colours {
        ColorSpace::Luma => ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageLuma8),
        ColorSpace::CMYK => ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgba8),
        _ => ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgb8),
    };
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Decoded {
        pixels: pixels.context("it has fewer pixels than it says")?,
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
        profile,
        is_cmyk: colours == ColorSpace::CMYK,
    })
}

fn explain_jpeg_error(error: DecodeErrors) -> anyhow::Error {
    if error.is_recoverable_eof() { anyhow!("it is cut short; copy it again") } else { error.into() }
}

/// Refuses a picture that decodes to too many `bytes`, before it is decoded.
fn check_size(width: u32, height: u32, bytes: u64, file_len: u64, before_large: impl FnOnce()) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(pixels > 0, "it has no pixels");
    ensure!(
        bytes <= MOST_BYTES,
        "its {width}x{height} pixels are past the limit of {} MB decoded; scale it down",
        MOST_BYTES >> 20
    );
    if bytes <= LARGE_BYTES {
        return Ok(());
    }
    ensure!(
        pixels / MOST_PIXELS_FOR_A_BYTE <= file_len,
        "it claims {width}x{height} pixels in {file_len} bytes, so it is damaged or blank; scale it down"
    );
    before_large();
    // The decoders end the process when the system refuses them memory, so it is asked first.
    let room = usize::try_from(PEAK_OVER_DECODED * bytes).ok().and_then(|len| memmap2::MmapMut::map_anon(len).ok());
    ensure!(room.is_some(), "there is not enough memory for its {width}x{height} pixels; scale it down");
    Ok(())
}
