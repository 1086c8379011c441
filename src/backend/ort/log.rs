//! The errors that ONNX Runtime logs. TensorRT gives its reasons only there, and returns just that it failed.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use ort::logging::LogLevel;

/// The first errors are the cause, and later ones follow from them.
const MOST_MESSAGES: usize = 4;

/// Providers log from threads of their own, so this is the process's and not a thread's.
static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn messages() -> MutexGuard<'static, Vec<String>> {
    MESSAGES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn record(level: LogLevel, message: &str) {
    let mut messages = messages();
    if matches!(level, LogLevel::Error | LogLevel::Fatal) && messages.len() < MOST_MESSAGES {
        messages.push(message.trim().into());
    }
}

/// Runs `work`, and adds to its error what was logged meanwhile and is not in it already.
pub fn with_logged_reasons<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    messages().clear();
    work().map_err(|error| {
        let known = format!("{error:#}");
        let mut reasons = std::mem::take(&mut *messages());
        reasons.retain(|reason| !known.contains(reason));
        if reasons.is_empty() { error } else { error.context(format!("ONNX Runtime reported: {}", reasons.join("; "))) }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_that_was_only_logged_reaches_the_error() {
        record(LogLevel::Error, "of an earlier call");
        let failure = with_logged_reasons(|| -> Result<()> {
            record(LogLevel::Warning, "a tactic was skipped");
            record(LogLevel::Error, "out of memory");
            record(LogLevel::Error, "no engine");
            anyhow::bail!("no engine")
        });
        assert_eq!(format!("{:#}", failure.unwrap_err()), "ONNX Runtime reported: out of memory: no engine");
    }
}
