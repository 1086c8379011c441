//! Loom's version of `../sync.rs`.

use std::cell::Cell;
use std::time::Duration;

pub use loom::hint::spin_loop;
pub use loom::sync::Mutex;
pub use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
pub use loom::thread::{Builder, JoinHandle, park, yield_now};

/// More spins would only add states that are all alike.
pub const SPINS_PER_PAUSE: u32 = 1;

/// Loom's `unpark` synchronises with its target at once, even one that never parks, which would hide missing acquires
/// and releases. So a worker that never sleeps is not unparked, and any other gets a turn first.
pub fn unpark(thread: &JoinHandle<()>) {
    yield_now();
    if !IDLE_TIME.get().is_zero() {
        thread.thread().unpark();
    }
}

thread_local! {
    /// What [`Instant::elapsed`] returns. All the threads of a model run on the thread of its test.
    pub static IDLE_TIME: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// A clock that the test sets, since a model must be deterministic.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        IDLE_TIME.get()
    }
}
