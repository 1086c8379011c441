//! Waiting in a way that a cancelled caller can leave.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::progress::Progress;

/// How often a wait for the network or for another process checks whether the work was cancelled.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A read from the network cannot be interrupted, so the work runs on a thread that a cancelled caller leaves
/// behind. That thread ends after its next read.
pub fn cancellable<T: Send + 'static>(
    progress: &Progress,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        progress.check()?;
        match receiver.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            finished => return finished.context("the download's thread ended without a result")?,
        }
    }
}
