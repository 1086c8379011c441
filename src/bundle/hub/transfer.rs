//! Brings one file into the cache. A broken transfer is resumed, and the file takes its name only with the right hash.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};

use super::client::{Client, RETRY_DELAYS, RemoteFile};
use super::failure::Failure;
use super::integrity;
use super::store::cannot_write;
use crate::error::Interrupted;
use crate::files;
use crate::progress::{Progress, Stage};

/// Files smaller than this arrive too soon for a progress bar.
const LEAST_BYTES_WITH_PROGRESS: u64 = 1 << 20;

/// The blob's lock must be held, which also covers its `.incomplete` file.
pub fn fetch(client: &Client, remote: &RemoteFile, blob: &Path, progress: &Progress) -> Result<()> {
    let path = blob.with_extension("incomplete");
    let opened = std::fs::create_dir_all(files::parent(blob))
        .and_then(|()| File::options().create(true).append(true).open(&path));
    let partial = opened.with_context(|| cannot_write(&path))?;
    let transfer = Transfer { client, remote, path: &path, partial, progress };
    let Err(error) = transfer.complete() else {
        let persist = || {
            transfer.partial.sync_all()?;
            std::fs::rename(&path, blob)?;
            files::sync_folder(files::parent(blob))
        };
        return persist().with_context(|| cannot_write(blob));
    };
    // After any other error the bytes are wrong, or they are what filled the disk.
    let can_resume = error.is::<Interrupted>()
        || error.downcast_ref().is_some_and(|failure| !matches!(failure, Failure::WrongBytes));
    if !can_resume || transfer.len() == 0 {
        // The download's own error is the one to report.
        let _ = std::fs::remove_file(&path);
    }
    Err(error)
}

struct Transfer<'a> {
    client: &'a Client,
    remote: &'a RemoteFile,
    path: &'a Path,
    partial: File,
    progress: &'a Progress,
}

impl Transfer<'_> {
    fn len(&self) -> u64 {
        self.partial.metadata().map_or(0, |metadata| metadata.len())
    }

    fn truncate(&self, len: u64) -> Result<()> {
        self.partial.set_len(len).with_context(|| cannot_write(self.path))
    }

    /// Tries again for as long as each try gets further than all before it.
    fn complete(&self) -> Result<()> {
        let mut furthest = self.len();
        let mut has_older_bytes = furthest > 0;
        let mut delays = RETRY_DELAYS.iter();
        loop {
            let Err(error) = self.try_once() else { return Ok(()) };
            let Some(failure) = error.downcast_ref::<Failure>() else { return Err(error) };
            if matches!(failure, Failure::WrongBytes) {
                // What an earlier run left may be at fault, as after a power cut.
                if !has_older_bytes {
                    return Err(error);
                }
                has_older_bytes = false;
                self.truncate(0)?;
                furthest = 0;
            } else if self.len() > furthest {
                furthest = self.len();
                delays = RETRY_DELAYS.iter();
            } else {
                match delays.next() {
                    Some(&delay) if failure.is_transient() => std::thread::sleep(delay),
                    _ => return Err(error),
                }
            }
        }
    }

    fn try_once(&self) -> Result<()> {
        self.progress.check()?;
        if self.remote.size.is_none_or(|size| self.len() < size) {
            self.receive()?;
        }
        let is_right = integrity::matches_etag(self.path, &self.remote.etag, self.remote.size);
        if is_right { Ok(()) } else { Err(Failure::WrongBytes.into()) }
    }

    /// Appends the rest of the file.
    fn receive(&self) -> Result<()> {
        let mut stream = self.client.open(self.remote, self.len())?;
        self.truncate(stream.offset)?;
        let mut done = stream.offset;
        let mut buffer = vec![0; 1 << 18];
        while let count @ 1.. = stream.bytes.read(&mut buffer).map_err(|error| self.client.failure(error))? {
            (&self.partial).write_all(&buffer[..count]).with_context(|| cannot_write(self.path))?;
            done += count as u64;
            match self.remote.size {
                Some(size) if done > size => return Err(Failure::WrongBytes.into()),
                Some(size @ LEAST_BYTES_WITH_PROGRESS..) => {
                    self.progress.advance(Stage::Download, done as usize, size as usize)
                }
                _ => {}
            }
            self.progress.check()?;
        }
        match self.remote.size {
            Some(size) if done < size => Err(Failure::Network(format!("it ended after {done} of {size} bytes")).into()),
            _ => Ok(()),
        }
    }
}
