//! The form that PyTorch has written since 1.6: a zip archive with `FOLDER/data.pkl`, and each storage as
//! `FOLDER/data/KEY`.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rawzip::{CompressionMethod, ZipArchive};

use super::objects::Saved;
use super::unpickler::unpickle;
use crate::checkpoint::formats::cursor::Cursor;
use crate::checkpoint::formats::header::{LONGEST_KEY, MOST_TENSORS, damaged, printable};
use crate::files::MappedFile;

pub fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

pub fn read(file: &MappedFile) -> Result<Saved<'_>> {
    // A small header stands before each member, and reading ahead of those would load much of the file.
    let members = file.without_read_ahead(|| members(file))?;
    let contents = |name: &str| members.get(name).map(|range| &file[range.clone()]);
    ensure!(
        contents("byteorder").is_none_or(|order| order == b"little"),
        "it was saved on a big-endian machine; load and save it with PyTorch on a little-endian one"
    );
    let pickled =
        contents("data.pkl").context("it is a zip archive without a data.pkl; unpack it, and pass what it holds")?;
    let pickle = unpickle(&mut Cursor::new(pickled))?;
    let storages =
        members.into_iter().filter_map(|(name, range)| Some((name.strip_prefix("data/")?.into(), range))).collect();
    Ok(Saved { pickle, storages })
}

/// Where each member that is needed lies, by its name within the archive's one folder.
fn members(bytes: &[u8]) -> Result<HashMap<String, Range<usize>>> {
    let broken = |error| damaged(format_args!("it is cut short or damaged ({error})"));
    let archive = ZipArchive::from_slice(bytes).map_err(broken)?;
    let mut members = HashMap::new();
    for (index, entry) in archive.entries().enumerate() {
        ensure!(index < MOST_TENSORS, damaged(format_args!("it has more than {MOST_TENSORS} members")));
        let entry = entry.map_err(broken)?;
        let path = str::from_utf8(entry.file_path().as_bytes()).unwrap_or_default();
        let name = path.split_once('/').map_or("", |(_, name)| name);
        let is_storage = name.starts_with("data/") && name.len() <= LONGEST_KEY;
        if !is_storage && !["data.pkl", "byteorder"].contains(&name) {
            continue;
        }
        ensure!(
            entry.compression_method() == CompressionMethod::STORE,
            "its member {} is compressed, so it cannot be mapped; load the file with PyTorch and save it again",
            printable(path)
        );
        let (start, end) = archive.get_entry(entry.wayfinder()).map_err(broken)?.compressed_data_range();
        let is_new = members.insert(name.into(), start as usize..end as usize).is_none();
        ensure!(is_new, damaged(format_args!("it has two members called {}", printable(name))));
    }
    Ok(members)
}
