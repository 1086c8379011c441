//! The one pool of threads that a session's networks take turns on.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::error::{Field, message};
use crate::kernels::Pool;

/// Clones share the pool. Its threads start on first use.
#[derive(Clone)]
pub struct SharedPool {
    threads: usize,
    pool: Arc<Mutex<Option<Pool>>>,
}

pub fn start_pool(threads: usize) -> Result<Pool> {
    Pool::new(threads).with_context(|| message!("cannot start the threads; lower ", Field::Threads))
}

impl SharedPool {
    pub fn new(threads: usize) -> Self {
        Self { threads, pool: Arc::default() }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Lends the pool to `work`, which must not ask for it again.
    pub fn with<T>(&self, work: impl FnOnce(&mut Pool) -> T) -> Result<T> {
        // A task that panics leaves the pool usable.
        let mut slot = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        let pool = match &mut *slot {
            Some(pool) => pool,
            empty => empty.insert(start_pool(self.threads)?),
        };
        Ok(work(pool))
    }
}
