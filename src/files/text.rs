//! Reading text and JSON, as editors and Python save them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::mapping::map;

/// Reads UTF-8, or the Unicode encoding that a byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not text in UTF-8; save it as that", path.display());
    Ok(text.into())
}

/// A JSON object. It is parsed as JSON5 because Python writes `-Infinity` and `NaN`, which become null.
pub fn parse_json(text: &str) -> Result<Map<String, Value>> {
    Ok(json5::from_str(text)?)
}

pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    parse_json(&read_text(path)?)
        .with_context(|| format!("{} is not a JSON object; correct it or fetch it again", path.display()))
}

/// Reads one of our own JSON files, unless its format is newer than `newest`.
pub fn read_versioned(path: &Path, newest: u64) -> Result<Map<String, Value>> {
    let fields = read_json(path)?;
    check_version(path, &fields, newest)?;
    Ok(fields)
}

pub fn check_version(path: &Path, fields: &Map<String, Value>, newest: u64) -> Result<()> {
    let version = fields.get("format_version").and_then(Value::as_u64).unwrap_or(0);
    ensure!(
        version <= newest,
        "{} has format_version {version}, but this fewstep reads up to {newest}; update fewstep",
        path.display()
    );
    Ok(())
}

/// Converts JSON fields to a type, naming the field that does not fit.
pub fn parse<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|error| anyhow!("{error}"))
}
