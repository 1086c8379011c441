//! The backward passes of the kernels, and the optimiser. A feature map's gradient is stored as the map is.

mod adamw;
mod attention;
mod blocks;
mod conv;
mod epilogue;
mod prologue;
mod target;
mod weights;

pub use adamw::{AdamState, AdamW, sum_of_squares};
pub use attention::AttentionMaps;
pub use blocks::BLOCKS;
pub use conv::dilate;
pub use epilogue::output_gradient;
pub use prologue::{InputGradient, NormGradient, Normalisation};
pub use target::GradientTarget;
pub use weights::ConvImage;
