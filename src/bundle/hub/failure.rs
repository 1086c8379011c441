//! The ways in which the hub fails to give a file.

use std::fmt;
use std::time::Duration;

use ureq::http::StatusCode;

use crate::error::{Field, Message, message};

/// The root of the error of a hub that was not asked, or that did not give a file.
#[derive(Debug)]
pub struct Unreachable(pub(super) Message);

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Unreachable {}

/// Why one request failed.
#[derive(Debug)]
pub enum Failure {
    /// The hub gives one answer for a model that does not exist and for one that the user may not see.
    NoSuchModel,
    NoSuchRevision,
    Status(u16),
    /// The reply lacks the hub's headers, as a captive portal's does.
    NotAHub,
    /// Nothing arrived for this long.
    Timeout(Duration),
    Network(String),
    /// What arrived does not have the file's size or hash.
    WrongBytes,
}

impl Failure {
    /// Whether the same request may succeed a moment later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Status(408 | 429 | 500..) | Self::Network(_))
    }

    /// What to tell the user who wanted this file of the repository `id`.
    pub fn explain(&self, id: &str, revision: &str, file: &str) -> Message {
        let remedy = match self {
            Self::NoSuchModel => {
                return message!(
                    "{id} is not a file or folder here, and the hub has no such model or denies access to it; ",
                    "check the name, or set HF_TOKEN"
                );
            }
            Self::NoSuchRevision => {
                return message!(
                    "{id} has no branch, tag or commit `{revision}`; check it on the hub, and write a slash in a branch's name as %2F"
                );
            }
            Self::Status(401 | 403) => "accept the model's terms on the hub and set HF_TOKEN, or try again".into(),
            Self::Status(_) | Self::WrongBytes => "try again later".into(),
            Self::NotAHub => "check HF_ENDPOINT, and whether this network wants you to sign in".into(),
            Self::Timeout(_) => "check the network and try again, or raise HF_HUB_DOWNLOAD_TIMEOUT".into(),
            Self::Network(_) => message!("check the network and try again, or pass a local model to ", Field::Model),
        };
        let reason = self.to_string();
        message!("cannot download {file} of {id} ({reason}); ", remedy)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchModel => write!(formatter, "there is no such model"),
            Self::NoSuchRevision => write!(formatter, "there is no such revision"),
            Self::Status(code) => {
                let reason = StatusCode::from_u16(*code).ok().and_then(|status| status.canonical_reason());
                write!(formatter, "the hub answered {code} {}", reason.unwrap_or("with an error"))
            }
            Self::NotAHub => write!(formatter, "the reply is not a hub's"),
            Self::Timeout(time) => write!(formatter, "nothing has arrived for {} s", time.as_secs()),
            Self::Network(reason) => write!(formatter, "{reason}"),
            Self::WrongBytes => write!(formatter, "the bytes that arrived do not have the file's hash"),
        }
    }
}

impl std::error::Error for Failure {}
