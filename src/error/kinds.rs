//! The kinds of error that a caller can tell apart.

use std::fmt;

use super::message::Message;

/// The root of an error that a different call would avoid: an option or a value that is refused.
#[derive(Debug)]
pub struct InvalidRequest(pub Message);

/// The root of the error of a sampler that has reached NaN or infinity.
#[derive(Debug)]
pub struct NotFinite(pub Message);

/// The root of the error of work that its caller has stopped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Interrupted;

impl fmt::Display for InvalidRequest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl fmt::Display for NotFinite {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for InvalidRequest {}
impl std::error::Error for NotFinite {}
impl std::error::Error for Interrupted {}

/// An [`InvalidRequest`] as an `anyhow::Error`, from the parts of a message.
macro_rules! invalid {
    ($($parts:tt)+) => {
        anyhow::Error::new($crate::error::InvalidRequest($crate::error::message!($($parts)+)))
    };
}
pub(crate) use invalid;

/// Returns an [`InvalidRequest`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($parts:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid!($($parts)+));
        }
    };
}
pub(crate) use require;
