//! Everything that the thread pool takes from the standard library to synchronise and to wait.
//!
//! The crate in `loom/` compiles `pool.rs` beside its own version of this module, which has loom's types.

pub use std::hint::spin_loop;
pub use std::sync::Mutex;
pub use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
pub use std::thread::{Builder, JoinHandle, park, yield_now};
pub use std::time::Instant;

/// A waiting thread makes a system call only once in this many spins, which is every few microseconds.
pub const SPINS_PER_PAUSE: u32 = 256;

/// Wakes the thread if it is parked, and otherwise makes its next [`park`] return at once.
pub fn unpark(thread: &JoinHandle<()>) {
    thread.thread().unpark();
}
