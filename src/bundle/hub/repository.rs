//! A model's repository at one revision, as the rest of the crate sees it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::cancellation::cancellable;
use super::client::Client;
use super::download::{Download, Fetched};
use super::failure::{Failure, Unreachable};
use super::store::Store;
use super::{environment, integrity};
use crate::error::{Field, message};
use crate::progress::Progress;

pub struct Repository {
    id: String,
    store: Store,
    client: Client,
    progress: Progress,
    /// The commit of the first download. The other files come from it too, even if the branch moves meanwhile.
    commit: RefCell<Option<String>>,
    /// Whether each cached file has the hash that it is stored under.
    is_intact: RefCell<HashMap<PathBuf, bool>>,
}

impl Repository {
    pub fn new(id: &str, revision: &str, progress: &Progress) -> Result<Self> {
        Ok(Self {
            id: id.into(),
            store: Store::new(id, revision)?,
            client: Client::new(id),
            progress: progress.clone(),
            commit: RefCell::default(),
            is_intact: RefCell::default(),
        })
    }

    /// The file, if it is in the hub's cache and intact.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        let path = self.store.find(file)?;
        let mut checked = self.is_intact.borrow_mut();
        let is_intact = *checked.entry(path.clone()).or_insert_with(|| integrity::is_intact(&path));
        is_intact.then_some(path)
    }

    /// Whether none of the cached files that were asked for is damaged.
    pub fn is_sound(&self) -> bool {
        self.is_intact.borrow().values().all(|&is_intact| is_intact)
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
        if environment::is_offline() {
            bail!(Unreachable(message!(
                self.id.as_str(),
                " is not whole in the cache, and HF_HUB_OFFLINE is set; unset it, or pass a local model to ",
                Field::Model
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

    /// Turns a request's failure into an [`Unreachable`] with a remedy. Other errors stay as they are.
    fn explain(&self, file: &str, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref::<Failure>() {
            Some(failure) => Unreachable(failure.explain(&self.id, self.store.revision(), file)).into(),
            None => error,
        }
    }
}
