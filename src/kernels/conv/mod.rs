//! Convolutions and linear layers.
//!
//! The output is cut into blocks of pixels that are sized for the level-2 cache. A block is first *prepared*: its input
//! goes through the prologue and any Winograd transform, and is encoded as rows. The rows are then *multiplied* by one
//! panel of packed weights after another, and the products go through the epilogue. An adapter adds a `branch`
//! between the two. Weights are stored either as those panels, or in a `compact` form that is expanded on use.

mod algorithm;
mod balance;
mod block;
mod branch;
mod branch_pack;
mod compact;
mod compact_pack;
mod direct;
mod epilogue;
mod expand;
mod filters;
mod forward;
mod layer;
mod pack;
mod sharing;
pub(super) mod transforms;
mod winograd;

pub use algorithm::Algorithm;
pub(super) use algorithm::tile_count;
pub use branch::{Branch, PackedFilters};
pub use branch_pack::LowRankChange;
pub use compact::Compact;
pub use epilogue::Output;
pub use filters::Filters;
pub use layer::Conv;
pub use pack::{Panels, UnpackedWeights};
