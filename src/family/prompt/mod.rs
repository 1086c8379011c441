//! Prompts as AUTOMATIC1111's web UI reads them: with weights and textual inversions, and in chunks.

mod chunks;
mod syntax;

pub use chunks::{Chunk, Chunker, CustomWord};
pub use syntax::{Piece, parse, schedule_in};
