//! The steps of one file's download: ask the hub about it, fetch it unless the cache has it, and name it.

use std::path::PathBuf;

use anyhow::Result;

use super::client::Client;
use super::store::Store;
use super::{integrity, transfer};
use crate::progress::Progress;

/// It owns what it needs, since it runs on a thread that may outlive its caller.
pub struct Download {
    pub store: Store,
    pub client: Client,
    pub progress: Progress,
    pub file: String,
    /// The commit to take the file from, if not the revision's newest.
    pub commit: Option<String>,
}

pub struct Fetched {
    pub path: PathBuf,
    pub commit: String,
}

impl Download {
    /// `None` if the repository has no such file.
    pub fn run(self) -> Result<Option<Fetched>> {
        let mut remote = self.client.describe(self.store.revision(), &self.file)?;
        if let Some(commit) = &self.commit
            && remote.as_ref().is_some_and(|remote| remote.commit != *commit)
        {
            remote = self.client.describe(commit, &self.file)?;
        }
        let Some(remote) = remote else {
            if let Some(commit) = &self.commit {
                self.store.note_absent(commit, &self.file);
            }
            return Ok(None);
        };
        let blob = self.store.blob(&remote.etag);
        let _lock = self.store.lock(&remote.etag, &self.progress)?;
        if !integrity::matches_etag(&blob, &remote.etag, remote.size) {
            transfer::fetch(&self.client, &remote, &blob, &self.progress)?;
        }
        let path = self.store.link(&remote.commit, &self.file, &blob)?;
        Ok(Some(Fetched { path, commit: remote.commit }))
    }
}
