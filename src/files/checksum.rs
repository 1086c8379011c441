//! Checksums that show whether a worn card or a power cut has changed a file that we wrote.

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use super::text::parse_json;

/// The field that holds a JSON file's checksum.
const FIELD: &str = "checksum";

/// XXH3, for files that are checked at every start: it keeps up with the memory, where BLAKE3 does not.
pub fn fast(bytes: &[u8]) -> [u8; 8] {
    twox_hash::XxHash3_64::oneshot(bytes).to_le_bytes()
}

/// What comes before a file's [`fast`] checksum, if that is right.
pub fn strip(file: &[u8]) -> Option<&[u8]> {
    let (contents, checksum) = file.split_last_chunk()?;
    (fast(contents) == *checksum).then_some(contents)
}

/// A JSON object with one more field, which is the checksum of the others.
#[derive(Serialize)]
pub struct Sealed<T> {
    #[serde(flatten)]
    contents: T,
    checksum: String,
}

pub fn seal<T: Serialize>(contents: T) -> Result<Sealed<T>> {
    // An `f32` is read back from its shortest digits as another `f64` than it converts to.
    let fields = parse_json(&serde_json::to_string(&contents)?)?;
    Ok(Sealed { contents, checksum: of_fields(&fields) })
}

/// Fails if the object has a checksum that is not its own. Earlier releases wrote none.
pub fn verify(fields: &Map<String, Value>) -> Result<()> {
    ensure!(
        fields.get(FIELD).is_none_or(|stored| *stored == of_fields(fields)),
        "it is damaged, for it does not match its {FIELD}; if you have edited it, delete that field"
    );
    Ok(())
}

/// It covers the values and not their spelling, so an editor may change the layout, and a later release the
/// way that it prints numbers.
fn of_fields(fields: &Map<String, Value>) -> String {
    let mut hasher = blake3::Hasher::new();
    hash_object(&mut hasher, fields.iter().filter(|(name, _)| *name != FIELD).collect());
    hasher.finalize().to_hex()[..32].into()
}

fn hash_object(hasher: &mut blake3::Hasher, mut fields: Vec<(&String, &Value)>) {
    fields.sort_by_key(|(name, _)| *name);
    hash_header(hasher, b'{', fields.len());
    for (name, value) in fields {
        hash_header(hasher, b'"', name.len()).update(name.as_bytes());
        hash_value(hasher, value);
    }
}

fn hash_value(hasher: &mut blake3::Hasher, value: &Value) {
    match value {
        Value::Null => _ = hasher.update(b"n"),
        Value::Bool(is_true) => _ = hasher.update(if *is_true { b"t" } else { b"f" }),
        Value::Number(number) => _ = hasher.update(b"#").update(&number.as_f64().unwrap_or_default().to_le_bytes()),
        Value::String(text) => _ = hash_header(hasher, b'"', text.len()).update(text.as_bytes()),
        Value::Array(items) => {
            hash_header(hasher, b'[', items.len());
            items.iter().for_each(|item| hash_value(hasher, item));
        }
        Value::Object(fields) => hash_object(hasher, fields.iter().collect()),
    }
}

fn hash_header(hasher: &mut blake3::Hasher, kind: u8, len: usize) -> &mut blake3::Hasher {
    hasher.update(&[kind]).update(&(len as u64).to_le_bytes())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_flipped_bit_changes_no_value_unnoticed() {
        let contents = json!({"scale": 0.18215f32, "names": ["a", null], "inner": {"on": true, "steps": 1000}});
        let text = serde_json::to_string_pretty(&seal(&contents).unwrap()).unwrap();
        let original = parse_json(&text).unwrap();
        verify(&original).unwrap();
        for bit in 0..8 * text.len() {
            let mut bytes = text.clone().into_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let parsed = str::from_utf8(&bytes).ok().and_then(|text| parse_json(text).ok());
            if let Some(fields) = parsed.filter(|fields| verify(fields).is_ok()) {
                assert!(["scale", "names", "inner"].iter().all(|&name| fields[name] == original[name]), "bit {bit}");
            }
        }
    }
}
