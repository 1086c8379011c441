//! Reverse-mode gradients of a program, on the same kernels that run it.
//!
//! A pass goes layer by layer over several images, and then follows the same program backwards. Only the steps' outputs
//! are kept in between: norms, activations and attention's scores are computed again. Each operator has its own
//! backward pass, in `ops`.

mod border;
mod passes;
mod resources;
mod schedule;
mod trained;

pub use passes::{Gradients, Tape};
pub use trained::TapeOptions;

pub use super::operator::parameters::Parameters;
