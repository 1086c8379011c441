//! The summaries of large files' tensors, kept for the life of the process. A first run opens its checkpoint to export
//! it, again to pack it and again for another autoencoder, and so reads it for its hash only once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use super::layout::Layout;
use crate::files::{FileStamp, MappedFile};

/// A smaller file is quick to read, and could be written twice within the grain of its date.
const LEAST_FILE_BYTES: usize = 64 << 20;
const MOST_FILES: usize = 16;

/// What one pass over a tensor's values finds.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The BLAKE3 of the values as `f32`.
    pub hash: blake3::Hash,
    pub is_finite: bool,
}

struct KnownFile {
    path: PathBuf,
    stamp: FileStamp,
    /// By the ends of their bytes.
    tensors: BTreeMap<[usize; 2], KnownTensor>,
}

struct KnownTensor {
    layout: Layout,
    summary: Summary,
}

/// The oldest is first.
static FILES: Mutex<Vec<KnownFile>> = Mutex::new(Vec::new());

pub(super) fn recall_or(
    file: &MappedFile,
    bytes: &Range<usize>,
    layout: &Layout,
    summarise: impl FnOnce() -> Summary,
) -> Summary {
    let path = (file.len() >= LEAST_FILE_BYTES).then(|| file.path().canonicalize().ok()).flatten();
    let Some(path) = path else { return summarise() };
    let place = [bytes.start, bytes.end];
    let lock = || FILES.lock().unwrap_or_else(PoisonError::into_inner);
    let is_this = |known: &KnownFile| known.path == path && known.stamp == file.stamp();
    if let Some(known) = lock().iter().find(|known| is_this(known)).and_then(|known| known.tensors.get(&place))
        && known.layout == *layout
    {
        return known.summary;
    }

    let summary = summarise();
    let mut files = lock();
    let mut known = match files.iter().position(is_this) {
        Some(index) => files.remove(index),
        None => KnownFile { path, stamp: file.stamp(), tensors: BTreeMap::new() },
    };
    known.tensors.insert(place, KnownTensor { layout: layout.clone(), summary });
    if files.len() == MOST_FILES {
        files.remove(0);
    }
    files.push(known);
    summary
}
