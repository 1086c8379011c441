//! Telling a wrong call from a failure.

/// The root of an error that a different call would avoid: an option or a value that is refused.
#[derive(Debug)]
pub struct InvalidRequest(pub String);

/// The root of the error of a sampler that has reached NaN or infinity.
#[derive(Debug)]
pub struct NotFinite(pub String);

/// The root of the error of work that its caller has stopped.
#[derive(Debug)]
#[non_exhaustive]
pub struct Interrupted;

macro_rules! errors {
    ($($name:ty: |$this:pat_param| $text:expr;)+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                formatter.write_str($text)
            }
        }

        impl std::error::Error for $name {}
    )+};
}

errors! {
    InvalidRequest: |error| &error.0;
    NotFinite: |error| &error.0;
    Interrupted: |_| "interrupted";
}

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
