//! When attention's scores need `f32`.
//!
//! A softmax turns an error in a score into the same relative error in a weight, and a scaled product's error is in
//! proportion to |q| |k|. That is large in a head that attends sharply, and in one whose channels are uneven. The
//! lengths cost nothing to know, since they are what the operands are scaled by.

use super::attention::Attention;
use super::layout::Encoding;

impl Attention {
    /// Whether scores would be too rough, for a query and a key that have these scales in the encoding.
    #[inline(always)]
    pub(super) fn is_too_sharp(&self, encoding: Encoding, query_scale: f32, key_scale: f32) -> bool {
        // The largest `scale · |q| |k|` at which a weight is still right to about 1%.
        let limit = if encoding == Encoding::F16 { 64.0 } else { 512.0 };
        let unit_scale = encoding.scale(1.0);
        encoding.is_scaled() && self.scale * (query_scale / unit_scale) * (key_scale / unit_scale) > limit
    }
}
