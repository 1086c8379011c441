//! The CPU back end: tract runs the graph, in which runs of our fused operators are single nodes.
//!
//! A graph is compiled once to a program (`compile`) of fused operators (`ops`), and its weights are packed once for an
//! instruction set (`pack`). Both are stored (`store`), so a warm start reads neither the graph's shapes nor the
//! weights. The `executor` runs a program, and the `tape` differentiates it. Adapters leave the pack as it is, and
//! become an `overlay` on it (`adapt`).

mod adapt;
mod arena;
mod compile;
mod embedding_table;
mod executor;
mod features;
mod graph;
mod guard;
mod network;
mod operand;
mod operator;
mod ops;
mod overlay;
mod pack;
mod packed;
mod program;
mod program_store;
mod runner;
mod shared_start;
mod step;
mod store;
pub mod tape;
mod target;
mod weight;

#[cfg(test)]
mod tests;

pub use features::last_features;
pub use network::CpuNetwork;
pub use store::pack_into_bundle;
pub use target::half_encoding;
