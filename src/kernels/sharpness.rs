//! Deciding when attention's scores need `f32`.
//!
//! A softmax turns an absolute error in a score into the same relative error in a weight, and a scaled product's error
//! is proportional to |q| |k|. That is large in a head that attends sharply, and in one whose channels are uneven. The
//! bound costs almost nothing at run time, because the operands are already scaled by those norms.

use super::layout::Encoding;

/// Whether scores would be too inexact in `encoding`, for a query and a key that were encoded with these scales.
#[inline(always)]
pub fn is_too_sharp(encoding: Encoding, softmax_scale: f32, query_scale: f32, key_scale: f32) -> bool {
    // This is the largest `softmax_scale · |q| |k|` at which a weight is still right to about 1%.
    let limit = if encoding == Encoding::F16 { 64.0 } else { 512.0 };
    let unit_scale = encoding.scale(1.0);
    encoding.is_scaled() && softmax_scale * (query_scale / unit_scale) * (key_scale / unit_scale) > limit
}
