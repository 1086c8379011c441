//! Errors, and the messages in them. A message names the fields at fault, which a front end spells in its own way.

mod field;
mod kinds;
mod message;

pub use field::Field;
pub use kinds::{Interrupted, InvalidRequest, NotFinite};
pub(crate) use kinds::{invalid, require};
pub(crate) use message::message;
pub use message::{Message, Spelling, describe};
