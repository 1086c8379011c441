//! What a fused operator must provide (`interface`), and what it is given to work with. The operators are in `ops`.

pub mod backward;
pub mod filter_packer;
pub mod forward;
pub mod interface;
pub mod matcher;
pub mod parameters;
pub mod prologue;
pub mod prologue_gradient;
pub mod tape_memory;
pub mod workers;
