//! The fused operators, one in each file.
//!
//! To add one, write a struct that implements `Pattern` and `Operator`, declare its module here, and give it a row in
//! the table. Then raise `COMPILER_REVISION`, as the snapshot test will ask.

pub mod attention;
pub mod conv;
pub mod import;
pub mod layer_norm;
pub mod lookup;
pub mod pointwise;
mod prologue_pattern;
pub mod resample;
mod table;

// Where two operators match the same node or value, the earlier row wins.
table::operators! {
    Attention(attention::AttentionOp),
    Conv(conv::ConvOp),
    Lookup(lookup::LookupOp),
    LayerNorm(layer_norm::LayerNormOp),
    Resample(resample::ResampleOp),
    Pointwise(pointwise::PointwiseOp),
    Import(import::ImportOp),
}
