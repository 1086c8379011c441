//! A convolution or a linear layer, which is a 1x1 convolution. It reads its input through a prologue, and writes its
//! output through an epilogue: biases, a residual, a gain, and the statistics for the next norm.

mod backward;
mod layer;
mod operator;
mod pattern;
mod precision;

pub use layer::{ConvOp, WeightTraits};
