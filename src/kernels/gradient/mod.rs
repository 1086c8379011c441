//! The backward passes of the kernels, and the optimiser. A feature map's gradient is stored as the map is.

mod adamw;
mod attention;
mod blocks;
mod conv;
mod epilogue;
mod prologue;
mod target;
mod weights;

pub use adamw::{AdamW, sum_of_squares};
pub use blocks::BLOCKS;
pub use conv::spread_pixels;
pub use epilogue::output_gradient;
pub use prologue::{InputGradient, NormGradient};
pub use target::Target;
