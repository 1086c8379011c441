//! Replacing the files of a bundle that others may be opening, so that they see all old or all new.
//!
//! One rename brings the new files into the bundle, as a folder. They are then moved out of that under
//! a lock, and if the writer is killed meanwhile, whoever next opens the bundle moves the rest.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};

use crate::files::{self, PartialFolder};

const NEXT: &str = ".fewstep-next";

/// `None` where a folder cannot be locked, as on some network disks.
fn lock(folder: &Path, take: fn(&File) -> std::io::Result<()>) -> Option<File> {
    File::open(folder).ok().filter(|file| take(file).is_ok())
}

fn is_pending(bundle: &Path) -> bool {
    // A link in a stranger's bundle would have us move files from elsewhere.
    bundle.join(NEXT).symlink_metadata().is_ok_and(|entry| entry.is_dir())
}

fn complete(bundle: &Path) -> Result<()> {
    let moved = || {
        files::sync_folder(bundle)?;
        for entry in bundle.join(NEXT).read_dir()?.collect::<std::io::Result<Vec<_>>>()? {
            std::fs::rename(entry.path(), bundle.join(entry.file_name()))?;
        }
        files::sync_folder(bundle).and_then(|()| std::fs::remove_dir(bundle.join(NEXT)))
    };
    if is_pending(bundle) { moved().with_context(|| files::cannot_write(bundle)) } else { Ok(()) }
}

/// Keeps the bundle whole and as it is, until the result is dropped.
pub fn hold(bundle: &Path) -> Result<Option<File>> {
    let shared = lock(bundle, File::lock_shared);
    if !is_pending(bundle) {
        return Ok(shared);
    }
    drop(shared);
    let exclusive = lock(bundle, File::lock);
    complete(bundle).map(|()| exclusive)
}

pub fn replace(bundle: &Path, new_files: PartialFolder) -> Result<()> {
    let _exclusive = lock(bundle, File::lock);
    complete(bundle)?;
    files::sync_folder(new_files.path()).with_context(|| files::cannot_write(bundle))?;
    new_files.keep_as(&bundle.join(NEXT))?;
    complete(bundle)
}
