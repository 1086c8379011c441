//! Writing files so that a failure or a kill never leaves half of one.

pub(crate) mod checksum;
mod mapping;
mod text;
mod writing;

pub(crate) use mapping::{FileStamp, MappedFile, map, open};
#[cfg(test)]
pub(crate) use text::parse_json;
pub(crate) use text::{check_version, parse, read_json, read_text, read_versioned};
pub(crate) use writing::{PARTIAL, PartialFolder, cannot_write, partial_file, require_free, sync_folder, write_bytes};
pub use writing::{check_writable, parent, write_new, write_whole};
