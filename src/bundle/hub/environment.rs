//! The settings that `huggingface_hub` takes from the environment, read as it reads them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;

fn text_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn is_on(name: &str) -> bool {
    text_variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_ascii_uppercase().as_str()))
}

/// `HF_HOME`. Its default is the same on every system.
fn home() -> Option<PathBuf> {
    let caches = || path_variable("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path_variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// The folder that holds the downloads, which may not exist yet.
pub fn cache_folder() -> Result<PathBuf> {
    let named = path_variable("HF_HUB_CACHE").or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home()?.join("hub"))).context("there is no folder for downloads; set HF_HOME or HOME")
}

pub fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE")
}

/// The hub's address, with no slash at its end.
pub fn endpoint() -> String {
    text_variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').into()
}

/// How long a request may go without a byte.
pub fn timeout() -> Duration {
    let seconds = text_variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
    let seconds = seconds.filter(|&seconds| seconds > 0).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    // A deadline that is too far ahead would overflow the clock.
    Duration::from_secs(seconds.min(u32::MAX.into()))
}

/// `HF_TOKEN`, or else the token that `hf auth login` has saved.
pub fn token() -> Option<String> {
    if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let saved = || {
        let path = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?;
        std::fs::read_to_string(path).ok()
    };
    let token = text_variable("HF_TOKEN").or_else(saved)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}
