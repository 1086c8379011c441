//! Telling a wrong call from a failure.

/// The root of an error that a different call would avoid: an option or a value that is refused.
#[derive(Debug)]
pub struct InvalidRequest(pub String);

impl std::fmt::Display for InvalidRequest {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for InvalidRequest {}

/// The root of the error of work that its caller has stopped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Interrupted;

impl std::fmt::Display for Interrupted {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Returns an [`InvalidRequest`] with this message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::InvalidRequest(format!($($message)+)).into());
        }
    };
}
pub(crate) use require;

/// Implements `Display` for option values as their names on the command line.
macro_rules! display_as_option_value {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let value = clap::ValueEnum::to_possible_value(self).ok_or(std::fmt::Error)?;
                formatter.pad(value.get_name())
            }
        }
    )+};
}
pub(crate) use display_as_option_value;
