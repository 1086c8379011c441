//! diffusers' configuration files. What cannot be honoured is refused by name.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::files;

/// Refuses a field that is set to anything but its value in `usual`. A list is one value for each level.
pub fn require_usual(fields: &Map<String, Value>, usual: &Value) -> Result<()> {
    for (name, value) in fields {
        let Some(usual) = usual.get(name) else { continue };
        let is_usual = |value: &Value| value == usual || value.is_number() && value.as_f64() == usual.as_f64();
        ensure!(
            value.as_array().map_or(is_usual(value), |list| list.iter().all(is_usual)),
            "{name} is {value}, and only {usual} is supported"
        );
    }
    Ok(())
}

pub fn check_widths(field: &str, widths: &[usize]) -> Result<()> {
    const MOST_LEVELS: usize = 12;
    const WIDEST: usize = 1 << 16;
    let levels = widths.len();
    ensure!((1..=MOST_LEVELS).contains(&levels), "{field} has {levels} entries, but must have 1 to {MOST_LEVELS}");
    ensure!(widths.iter().all(|width| (1..=WIDEST).contains(width)), "each of {field} must be from 1 to {WIDEST}");
    Ok(())
}

/// Gives each field that is not set its value in `defaults`.
pub fn fill_defaults(fields: &mut Map<String, Value>, defaults: &Value) {
    for (name, value) in defaults.as_object().into_iter().flatten() {
        fields.entry(name).or_insert_with(|| value.clone());
    }
}

/// A file's fields, less those that are null and not `nullable`.
pub fn set_fields(path: &Path, nullable: &[&str]) -> Result<Map<String, Value>> {
    Ok(without_nulls(files::read_json(path)?, nullable))
}

pub fn without_nulls(mut fields: Map<String, Value>, nullable: &[&str]) -> Map<String, Value> {
    fields.retain(|name, value| !value.is_null() || nullable.contains(&name.as_str()));
    fields
}

/// The fields of an object that `json!` has made.
pub fn fields_of(object: Value) -> Map<String, Value> {
    if let Value::Object(fields) = object { fields } else { Map::new() }
}

pub fn class_name(fields: &Map<String, Value>) -> Option<&str> {
    fields.get("_class_name")?.as_str()
}
