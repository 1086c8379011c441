//! Which algorithm and which encoding each convolution gets.

use super::layer::ConvOp;
use crate::backend::cpu::operator::interface::Specialisation;
use crate::backend::options::Precision;
use crate::kernels::{Algorithm, Encoding};

/// A layer whose weights each serve at most this many rows waits for memory, not for arithmetic.
const MEMORY_BOUND_ROWS: usize = 24;

pub fn specialise(op: &mut ConvOp, setting: &Specialisation) {
    let needs_f32 = op.is_sensitive && setting.precision == Precision::Half;
    let is_quantised = !needs_f32 && (setting.encoding == Encoding::I16 || setting.precision == Precision::Int8);
    // At an odd side, the padding lies where an upsample-conv would see the last pixel again.
    let doubles = op.prologue.upsample && op.prologue.size.iter().all(|side| side.is_multiple_of(2));
    let algorithm = if doubles && op.conv.keeps_size(op.prologue.size) {
        Algorithm::UpsampleConv
    } else if is_quantised {
        // Quantised weights are small enough for F(4) in the largest layers too, so their number is left out.
        Algorithm::choose(op.conv.filters.kernel, op.conv.stride, op.conv.size, 0)
    } else {
        op.conv.filters.algorithm
    };
    op.change_filters(|filters| filters.algorithm = algorithm);
    let encoding = if needs_f32 { Some(Encoding::F32) } else { reduced_encoding(op, setting) };
    op.change_filters(|filters| filters.encoding = encoding);
}

/// An encoding with fewer bits than the engine's own, if the layer gains by one and can bear it.
fn reduced_encoding(op: &ConvOp, setting: &Specialisation) -> Option<Encoding> {
    // The time embedding keeps 16 bits. Its error is the same at every pixel, and 12 bits there can cost 15 dB.
    if !setting.depends_on_image {
        return None;
    }
    // The errors of the first and the last convolution reach the output by the shortest way, so they get no int8.
    if setting.precision == Precision::Int8 && !setting.is_outermost && suits_int8(op, setting) {
        return Some(Encoding::I8);
    }
    (setting.encoding == Encoding::I16 && op.conv.gemm_rows() <= MEMORY_BOUND_ROWS).then_some(Encoding::I12)
}

/// int8 has one scale for each row, which suits the output of a norm or of attention. It does not suit the residual
/// stream, whose channels differ in range by orders of magnitude: on the default model, the shortcuts in int8 cost
/// 25 dB. An upsample-conv reads that stream too, but its transforms amplify no error, and it costs only 0.6 dB.
fn suits_int8(op: &ConvOp, setting: &Specialisation) -> bool {
    op.prologue.norm.is_some()
        || op.conv.filters.algorithm == Algorithm::UpsampleConv
        || op.prologue.sources.iter().all(|&map| setting.has_even_channels[map])
}
