//! A sentence that remembers where it names fields.

use std::cell::Cell;
use std::fmt;
use std::ops::{Deref, Range};

use super::field::Field;

/// How a front end writes a field: as a flag, say, or as a key of its own API.
pub type Spelling = fn(Field) -> String;

/// The text of an error or a note. It is displayed with each field's name in backticks.
#[derive(Clone, Default, PartialEq)]
pub struct Message {
    text: String,
    mentions: Vec<Mention>,
}

/// Fields are kept by position and not found by searching, so that a user's own text is never taken for one.
#[derive(Clone, PartialEq)]
struct Mention {
    field: Field,
    place: Range<usize>,
}

thread_local! {
    /// Set while [`describe`] runs. anyhow gives no access to the contexts in an error's chain but to display them.
    static SPELLING: Cell<Option<Spelling>> = const { Cell::new(None) };
}

/// An error and its causes on one line, with each field as `spelling` writes it.
pub fn describe(error: &anyhow::Error, spelling: Spelling) -> String {
    let outer = SPELLING.replace(Some(spelling));
    let text = format!("{error:#}");
    SPELLING.set(outer);
    text
}

impl Message {
    /// The fields that it names, in order. The first is usually the one at fault.
    pub fn fields(&self) -> impl Iterator<Item = Field> {
        self.mentions.iter().map(|mention| mention.field)
    }

    /// Its text, with each field as `spelling` writes it.
    pub fn spelled(&self, spelling: Spelling) -> String {
        let mut text = self.text.clone();
        for mention in self.mentions.iter().rev() {
            text.replace_range(mention.place.clone(), &spelling(mention.field));
        }
        text
    }

    /// "a, b and c".
    pub(crate) fn list(items: &[impl Clone + Into<Self>]) -> Self {
        let mut message = Self::default();
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                message.push(if index + 1 == items.len() { " and " } else { ", " });
            }
            message.push(item.clone());
        }
        message
    }

    pub(crate) fn push(&mut self, part: impl Into<Self>) {
        let part = part.into();
        let offset = self.text.len();
        for Mention { field, place } in part.mentions {
            self.mentions.push(Mention { field, place: offset + place.start..offset + place.end });
        }
        self.text += &part.text;
    }
}

impl From<Field> for Message {
    fn from(field: Field) -> Self {
        let text = format!("`{field}`");
        Self { mentions: vec![Mention { field, place: 0..text.len() }], text }
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self { text, mentions: Vec::new() }
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<std::path::Display<'_>> for Message {
    fn from(path: std::path::Display<'_>) -> Self {
        path.to_string().into()
    }
}

impl Deref for Message {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match SPELLING.get() {
            Some(spelling) => formatter.write_str(&self.spelled(spelling)),
            None => formatter.write_str(&self.text),
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, formatter)
    }
}

/// Joins its parts into a [`Message`]. A literal is a format string, and any other part converts into a message:
/// `message!(Field::Steps, " is {steps}, but must be at least 1")`.
macro_rules! message {
    (@push $message:ident) => {};
    (@push $message:ident $text:literal $(, $($rest:tt)*)?) => {
        $message.push(std::fmt::format(format_args!($text)));
        $crate::error::message!(@push $message $($($rest)*)?);
    };
    (@push $message:ident $part:expr $(, $($rest:tt)*)?) => {
        $message.push($part);
        $crate::error::message!(@push $message $($($rest)*)?);
    };
    ($($parts:tt)+) => {{
        let mut message = $crate::error::Message::default();
        $crate::error::message!(@push message $($parts)+);
        message
    }};
}
pub(crate) use message;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_respelled_at_every_depth_and_a_user_s_text_is_not() {
        let file = "`steps`.png";
        let cause = anyhow::Error::msg(message!(Field::Steps, " does not suit {file}"));
        let error = cause.context(message!("cannot use ", Field::Lora)).context(message!(Field::CfgScale));
        assert_eq!(
            describe(&error, |field| format!("<{field}>")),
            "<cfg_scale>: cannot use <lora>: <steps> does not suit `steps`.png"
        );
        assert_eq!(format!("{error:#}"), "`cfg_scale`: cannot use `lora`: `steps` does not suit `steps`.png");
    }
}
