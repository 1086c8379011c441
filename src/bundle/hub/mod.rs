//! Files of a model on the Hugging Face hub, through the cache that its Python library also uses.
//!
//! The hub's own Rust client stores error replies as files, checks no hash, does not resume, and sends
//! telemetry, so the few requests that a download takes are made here.

mod client;
mod store;
mod transfer;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::client::{Client, Failure, MAIN};
use self::store::Store;
use crate::Progress;

pub use store::cache_folder;

/// How often a wait for the network or for another process looks whether the work was cancelled.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The root of the error of a hub that was not asked, or that did not give a file.
#[derive(Debug)]
pub struct Unreachable(String);

impl std::fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

pub struct Repository {
    id: String,
    store: Store,
    client: Client,
    progress: Progress,
    /// The commit of the first download. The other files come from it too, even if the branch moves meanwhile.
    commit: RefCell<Option<String>>,
    /// Whether each cached file has the hash that it is stored under.
    verdicts: RefCell<HashMap<PathBuf, bool>>,
}

impl Repository {
    pub fn new(id: &str, progress: &Progress) -> Result<Self> {
        Ok(Self {
            id: id.into(),
            store: Store::new(id)?,
            client: Client::new(id),
            progress: progress.clone(),
            commit: RefCell::default(),
            verdicts: RefCell::default(),
        })
    }

    /// The file, if it is in the hub's cache and intact.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let path = self.store.find(file)?;
        let is_intact = *self.verdicts.borrow_mut().entry(path.clone()).or_insert_with(|| store::is_intact(&path));
        is_intact.then_some(path)
    }

    /// Whether none of the cached files that were asked for is damaged.
    pub fn is_sound(&self) -> bool {
        self.verdicts.borrow().values().all(|&is_intact| is_intact)
    }

    /// Whether the cache has the file, or has noted that the repository lacks it.
    pub fn knows(&self, file: &str) -> bool {
        self.store.find(file).is_some() || self.store.is_noted_absent(file)
    }

    /// Makes later downloads add to the commit that the cache has.
    pub fn stay_at_cached_commit(&self) {
        self.commit.replace(self.store.commit());
    }

    /// The file, or `None` if the repository has no such file.
    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        if client::is_set("HF_HUB_OFFLINE") {
            bail!(Unreachable(format!(
                "{} is not whole in the cache, and HF_HUB_OFFLINE is set; unset it, or pass a local model to --model",
                self.id
            )));
        }
        let download = Download {
            store: self.store.clone(),
            client: self.client.clone(),
            progress: self.progress.clone(),
            file: file.into(),
            commit: self.commit.borrow().clone(),
        };
        let fetched = cancellable(&self.progress, move || download.run()).map_err(|error| self.explain(file, error))?;
        let Some(Fetched { path, commit }) = fetched else { return Ok(None) };
        self.commit.replace(Some(commit));
        Ok(Some(path))
    }

    fn explain(&self, file: &str, error: anyhow::Error) -> anyhow::Error {
        let id = &self.id;
        let Some(failure) = error.downcast_ref::<Failure>() else { return error };
        let remedy = match failure {
            Failure::NoSuchModel => {
                return Unreachable(format!(
                    "{id} is not a file or folder here, and the hub has no such model or denies access to it; check the name, or set HF_TOKEN"
                )).into();
            }
            Failure::Status(401 | 403) => "accept the model's terms on the hub and set HF_TOKEN, or try again",
            Failure::Status(_) | Failure::WrongBytes => "try again later",
            Failure::NotAHub => "check HF_ENDPOINT, and whether this network wants you to sign in",
            Failure::Silent(_) => "check the network and try again, or raise HF_HUB_DOWNLOAD_TIMEOUT",
            Failure::Network(_) => "check the network and try again, or pass a local model to --model",
        };
        Unreachable(format!("cannot download {file} of {id} ({failure}); {remedy}")).into()
    }
}

struct Download {
    store: Store,
    client: Client,
    progress: Progress,
    file: String,
    commit: Option<String>,
}

struct Fetched {
    path: PathBuf,
    commit: String,
}

impl Download {
    fn run(self) -> Result<Option<Fetched>> {
        let mut remote = self.client.describe(MAIN, &self.file)?;
        if let Some(commit) = &self.commit
            && remote.as_ref().is_some_and(|remote| remote.commit != *commit)
        {
            remote = self.client.describe(commit, &self.file)?;
        }
        let Some(remote) = remote else {
            self.commit.iter().for_each(|commit| self.store.note_absent(commit, &self.file));
            return Ok(None);
        };
        let blob = self.store.blob(&remote.etag);
        let _lock = self.store.lock(&remote.etag, &self.progress)?;
        if !store::has_contents(&blob, &remote.etag, remote.size) {
            transfer::fetch(&self.client, &remote, &blob, &self.progress)?;
        }
        let path = self.store.link(&remote.commit, &self.file, &blob)?;
        Ok(Some(Fetched { path, commit: remote.commit }))
    }
}

/// A read from the network cannot be interrupted, so the work runs on a thread that a cancelled caller leaves
/// behind. That thread ends after its next read.
fn cancellable<T: Send + 'static>(progress: &Progress, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (sender, result) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work())))?;
    loop {
        progress.check()?;
        match result.recv_timeout(POLL_INTERVAL) {
            Err(RecvTimeoutError::Timeout) => {}
            finished => return finished.context("the download's thread ended without a result")?,
        }
    }
}
