//! The chunks that state a PNG's colour space without an ICC profile.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use moxcms::{Chromaticity, CicpProfile, ColorPrimaries, ColorProfile, MatrixCoefficients, ToneReprCurve};
use png::{CodingIndependentCodePoints, ScaledFloat, SourceChromaticities};

/// Programs that mean sRGB write a `gAMA` of about this, whose curve is near sRGB's but not the same.
const SRGB_GAMMA: f32 = 1.0 / 2.2;
const GAMMA_TOLERANCE: f32 = 0.005;

/// The ICC profile that those chunks amount to. The format ranks `cICP` first, then `iCCP`, `sRGB` and the others.
pub fn profile(path: &Path) -> Result<Option<Vec<u8>>> {
    let reader = png::Decoder::new(BufReader::new(File::open(path)?)).read_info()?;
    let info = reader.info();
    let profile = if let Some(codes) = info.coding_independent_code_points {
        from_code_points(codes)
            .context("its cICP chunk names an unknown or a high-range colour space; save it in sRGB")?
    } else if info.icc_profile.is_none()
        && info.srgb.is_none()
        && (info.gama_chunk.is_some() || info.chrm_chunk.is_some())
    {
        from_gamma_and_primaries(info.gama_chunk, info.chrm_chunk)
    } else {
        return Ok(None);
    };
    Ok(Some(profile.encode()?))
}

fn from_code_points(codes: CodingIndependentCodePoints) -> Option<ColorProfile> {
    // H.273's codes for the high-range transfer functions, which have no single rendering in sRGB.
    const PQ_AND_HLG: [u8; 2] = [16, 18];
    if PQ_AND_HLG.contains(&codes.transfer_function) || !codes.is_video_full_range_image {
        return None;
    }
    let profile = ColorProfile::new_from_cicp(CicpProfile {
        color_primaries: codes.color_primaries.try_into().ok()?,
        transfer_characteristics: codes.transfer_function.try_into().ok()?,
        matrix_coefficients: MatrixCoefficients::Identity,
        full_range: true,
    });
    profile.red_trc.is_some().then_some(profile)
}

fn from_gamma_and_primaries(gamma: Option<ScaledFloat>, chromaticities: Option<SourceChromaticities>) -> ColorProfile {
    let mut profile = ColorProfile::new_srgb();
    profile.cicp = None;
    if let Some(SourceChromaticities { white, red, green, blue }) = chromaticities {
        let point = |(x, y): (ScaledFloat, ScaledFloat)| Chromaticity { x: x.into_value(), y: y.into_value() };
        let primaries = ColorPrimaries { red: point(red), green: point(green), blue: point(blue) };
        profile.update_rgb_colorimetry(point(white).to_xyyb(), primaries);
    }
    let gamma = gamma.map_or(SRGB_GAMMA, ScaledFloat::into_value);
    if gamma > 0.0 && (gamma - SRGB_GAMMA).abs() > GAMMA_TOLERANCE {
        for curve in [&mut profile.red_trc, &mut profile.green_trc, &mut profile.blue_trc] {
            *curve = Some(ToneReprCurve::Parametric(vec![gamma.recip()]));
        }
    }
    profile
}
