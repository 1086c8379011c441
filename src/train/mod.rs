//! Training on the device: all weights, a LoRA adapter, a variance head, or a new network.

mod checkpoint;
mod data;
mod folder;
mod identity;
mod log;
mod mode;
mod objective;
mod options;
mod publish;
mod records;
mod run;
mod start;
mod state;
mod trainer;

#[cfg(test)]
mod tests;

pub use options::{Process, Training};
pub use run::Trained;
pub use start::finetune;
