//! Checks a cached file against the hash that the hub names it by.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest;

/// Whether a file in a snapshot has the hash that its blob is named by. A copy has no such name, and is trusted.
pub fn is_intact(path: &Path) -> bool {
    let Ok(blob) = path.read_link() else { return true };
    matches_etag(path, &blob.file_name().unwrap_or_default().to_string_lossy(), None)
}

/// The hub tags a large file with its SHA-256, and a small one with git's SHA-1 of the blob. Of a mirror's other
/// tags, only the size can be checked. A file that cannot be read does not match.
pub fn matches_etag(path: &Path, etag: &str, size: Option<u64>) -> bool {
    let matches = || -> io::Result<bool> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        if size.is_some_and(|size| size != len) {
            return Ok(false);
        }
        let is_hexadecimal = etag.chars().all(|letter| letter.is_ascii_hexdigit());
        let digits = match etag.len() {
            64 if is_hexadecimal => hex_digest(&digest::SHA256, "", file)?,
            40 if is_hexadecimal => hex_digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {len}\0"), file)?,
            _ => return Ok(true),
        };
        Ok(digits.eq_ignore_ascii_case(etag))
    };
    matches().unwrap_or(false)
}

fn hex_digest(algorithm: &'static digest::Algorithm, prefix: &str, mut file: File) -> io::Result<String> {
    let mut hash = digest::Context::new(algorithm);
    hash.update(prefix.as_bytes());
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
