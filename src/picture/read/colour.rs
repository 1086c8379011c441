//! From a picture's colour profile to sRGB, which models are trained in.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use image::Rgba32FImage;
use moxcms::{CmsError, ColorProfile, DataColorSpace, Layout, TransformF32Executor, TransformOptions};

use super::decode::Decoded;

/// A folder's pictures mostly share one profile, and making its tables takes longer than reading a small picture.
static LAST_USED: Mutex<Option<CachedTransform>> = Mutex::new(None);

struct CachedTransform {
    profile: Vec<u8>,
    to_srgb: Option<ToSrgb>,
}

#[derive(Clone)]
pub struct ToSrgb {
    space: DataColorSpace,
    /// To RGB, from as many channels as the space has.
    transform: Arc<TransformF32Executor>,
}

impl ToSrgb {
    /// `None` if the picture is in sRGB already.
    pub fn for_picture(picture: &Decoded) -> Result<Option<Self>> {
        let Some(profile) = &picture.profile else { return Ok(None) };
        let to_srgb = Self::cached(profile)
            .map_err(|error| anyhow!("its colour profile cannot be used ({error}); save it in sRGB"))?;
        let space = to_srgb.as_ref().map(|to_srgb| to_srgb.space);
        ensure!(
            !picture.is_cmyk || space == Some(DataColorSpace::Cmyk),
            "it is in CMYK, but its colour profile is not; save it in sRGB"
        );
        // Editors leave the old profile in a picture that they convert, and viewers then ignore it.
        let applies = match space {
            Some(DataColorSpace::Cmyk) => picture.is_cmyk,
            Some(DataColorSpace::Gray) => !picture.pixels.color().has_color(),
            _ => true,
        };
        Ok(to_srgb.filter(|_| applies))
    }

    fn cached(profile: &[u8]) -> Result<Option<Self>, CmsError> {
        let mut last_used = LAST_USED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = last_used.as_ref().filter(|cached| cached.profile == profile) {
            return Ok(cached.to_srgb.clone());
        }
        let to_srgb = Self::new(profile)?;
        *last_used = Some(CachedTransform { profile: profile.into(), to_srgb: to_srgb.clone() });
        Ok(to_srgb)
    }

    fn new(profile: &[u8]) -> Result<Option<Self>, CmsError> {
        let profile = ColorProfile::new_from_slice(profile)?;
        let layout = match profile.color_space {
            DataColorSpace::Gray => Layout::Gray,
            DataColorSpace::Cmyk => Layout::Rgba,
            DataColorSpace::Rgb => Layout::Rgb,
            _ => return Err(CmsError::UnsupportedProfileConnection),
        };
        let transform = profile.create_transform_f32(
            layout,
            &ColorProfile::new_srgb(),
            Layout::Rgb,
            TransformOptions::default(),
        )?;
        let to_srgb = Self { space: profile.color_space, transform };
        Ok((!to_srgb.is_identity()?).then_some(to_srgb))
    }

    /// The many profiles of sRGB itself differ in their rounding, and should leave every pixel as it is.
    fn is_identity(&self) -> Result<bool, CmsError> {
        const LEVELS: [f32; 5] = [0.03, 0.2, 0.5, 0.8, 1.0];
        const TOLERANCE: f32 = 2.0 / 255.0;
        let is_grey = self.space == DataColorSpace::Gray;
        let probes = Rgba32FImage::from_fn(LEVELS.len() as u32, LEVELS.len() as u32, |x, y| {
            let first = LEVELS[x as usize];
            let second = LEVELS[y as usize];
            // Beside a bright channel, a dark one would show the rounding of the primaries.
            let others = if is_grey { first } else { (first + second) / 2.0 };
            image::Rgba([first.max(others / 2.0), others, others, 1.0])
        });
        let mut converted = probes.clone();
        self.apply(&mut converted)?;
        let is_near =
            probes.iter().zip(converted.iter()).all(|(probe, converted)| (probe - converted).abs() < TOLERANCE);
        Ok(is_near && self.space != DataColorSpace::Cmyk)
    }

    /// Converts the pixels in place.
    pub fn apply(&self, pixels: &mut Rgba32FImage) -> Result<(), CmsError> {
        let width = pixels.width() as usize;
        let mut stored = Vec::new();
        let mut srgb = vec![[0.0; 3]; width];
        for row in pixels.as_chunks_mut::<4>().0.chunks_exact_mut(width) {
            stored.clear();
            for pixel in row.iter_mut() {
                match self.space {
                    DataColorSpace::Gray => stored.push(pixel[0]),
                    DataColorSpace::Cmyk => {
                        // The file stores 1 for no ink. Its fourth channel is black, and becomes an opaque alpha.
                        stored.extend(pixel.map(|value| 1.0 - value));
                        pixel[3] = 1.0;
                    }
                    _ => stored.extend(&pixel[..3]),
                }
            }
            self.transform.transform(&stored, srgb.as_flattened_mut())?;
            for (pixel, colour) in row.iter_mut().zip(&srgb) {
                pixel[..3].copy_from_slice(&colour.map(|value| value.clamp(0.0, 1.0)));
            }
        }
        Ok(())
    }
}
