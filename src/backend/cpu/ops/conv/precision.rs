//! Which algorithm, which arithmetic and which storage each convolution gets.
//!
//! In a lean pack only the algorithm may follow the image's size, since that alone leaves the stored bytes as they are.

use super::layer::ConvOp;
use crate::backend::cpu::operator::interface::Specialisation;
use crate::backend::options::Precision;
use crate::kernels::{Algorithm, Compact, Encoding};

/// A layer whose weights each serve at most this many rows waits for memory, not for arithmetic.
const MEMORY_BOUND_ROWS: usize = 24;

pub fn specialise(op: &mut ConvOp, setting: &Specialisation) {
    // At an odd side, the padding lies where an upsample-conv would see the last pixel again.
    let is_upsample_conv = op.prologue.upsample
        && op.prologue.size.iter().all(|side| side.is_multiple_of(2))
        && op.conv.keeps_size(op.prologue.size);
    let arithmetic = arithmetic(op, setting, is_upsample_conv);
    let compact = storage(op, setting, arithmetic);
    let is_quantised = arithmetic != Encoding::F32 && (setting.encoding == Encoding::I16 || setting.multiplies_bytes);
    let algorithm = if is_upsample_conv {
        Algorithm::UpsampleConv
    } else if is_quantised || compact.is_some() {
        // Such weights are small enough for F(4) in the largest layers too, so their number is left out.
        Algorithm::choose(op.conv.filters.kernel, op.conv.stride, op.conv.size, 0)
    } else {
        op.conv.filters.algorithm
    };
    op.change_filters(|filters| filters.algorithm = algorithm);

    // The time embedding's error is the same at every pixel, and 12 bits there can cost 15 dB.
    let takes_12_bits = arithmetic == Encoding::I16
        && !setting.is_lean
        && compact.is_none()
        && setting.depends_on_image
        && op.conv.gemm_rows() <= MEMORY_BOUND_ROWS;
    let encoding = if takes_12_bits { Encoding::I12 } else { arithmetic };
    op.change_filters(|filters| {
        filters.encoding = (encoding != setting.encoding).then_some(encoding);
        filters.compact = compact;
    });
}

fn arithmetic(op: &ConvOp, setting: &Specialisation, is_upsample_conv: bool) -> Encoding {
    if setting.precision == Precision::Half && (op.traits.feeds_sharp_attention || op.traits.reads_offset) {
        return Encoding::F32;
    }
    // Byte products have one scale for each row, which suits the output of a norm or of attention. It does not suit the
    // residual stream, whose channels differ in range by orders of magnitude: on the default model, the shortcuts cost
    // 25 dB. An upsample-conv reads that stream too, but its transforms amplify no error, and it costs only 0.6 dB.
    let has_even_rows = op.prologue.norm.is_some()
        || is_upsample_conv && !setting.is_lean
        || op.prologue.sources.iter().all(|&map| setting.has_even_channels[map]);
    let takes_bytes = setting.multiplies_bytes && setting.depends_on_image && !setting.is_outermost && has_even_rows;
    if takes_bytes { Encoding::I8 } else { setting.encoding }
}

/// `None` if the weights are stored as they are multiplied.
fn storage(op: &ConvOp, setting: &Specialisation, arithmetic: Encoding) -> Option<Compact> {
    let bits = stored_bits(op, setting);
    let rounded = Compact::rounded(bits, op.conv.filters.kernel);
    if !setting.is_lean {
        // A small network is stored for speed, unless that would leave the precision without effect.
        return (!setting.multiplies_bytes && bits < setting.encoding.bits()).then_some(rounded);
    }
    let grid = op.traits.grid.filter(|_| setting.precision != Precision::F32);
    grid.or((op.conv.is_3x3_stride_1() || bits < arithmetic.bits()).then_some(rounded))
}

fn stored_bits(op: &ConvOp, setting: &Specialisation) -> usize {
    // The errors of these reach the output by the shortest way, or reach all its pixels alike.
    let is_time_embedding = !setting.depends_on_image && op.conv.size == [1, 1];
    match setting.precision {
        Precision::Int8 if op.traits.reads_offset || setting.is_outermost || is_time_embedding => 16,
        Precision::Int8 => 8,
        Precision::Half if !op.traits.reads_offset => 16,
        _ => 32,
    }
}
