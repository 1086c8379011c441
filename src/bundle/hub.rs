//! Files of a model on the Hugging Face hub, through the cache that its Python library also uses.

use std::path::PathBuf;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFClientSync, HFError};

use crate::{Progress, Stage};

/// Files smaller than this arrive too soon for a progress bar.
const SHOWN_BYTES: u64 = 1 << 20;

/// Seconds without a byte after which a download is given up, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const PATIENCE: u64 = 60;

#[derive(Clone)]
pub struct Repository {
    client: HFClientSync,
    id: String,
    progress: Progress,
}

impl Repository {
    pub fn new(id: &str, progress: &Progress) -> Result<Self> {
        let client = HFClient::builder().retry_max_attempts(2).build_sync();
        let client = client.context("cannot set up the hub's client; check HF_ENDPOINT and SSL_CERT_FILE")?;
        Ok(Self { client, id: id.into(), progress: progress.clone() })
    }

    /// The file, if it is already in the hub's cache.
    pub fn cached(&self, file: &str) -> Option<PathBuf> {
        self.fetch(file, true, mpsc::channel().0).ok()
    }

    /// The file, or `None` if the repository has no such file.
    pub fn download(&self, file: &str) -> Result<Option<PathBuf>> {
        let id = &self.id;
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_uppercase();
        if ["1", "ON", "YES", "TRUE"].contains(&offline.as_str()) {
            bail!("{id} is not in the cache, and HF_HUB_OFFLINE is set; unset it, or pass a local model to --model");
        }
        let started = SystemTime::now();
        match self.fetch_watched(file)? {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(HFError::RepoNotFound { .. } | HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => {
                bail!(
                    "{id} is not a file or folder here, and the hub has no such model or denies access to it; check the name, or set HF_TOKEN"
                )
            }
            Err(error) => {
                self.remove_cut_downloads(started);
                let remedy = match error {
                    HFError::Io(_) => "check that HF_HOME is writable and has free space",
                    _ => "check the network and try again, or pass a local model to --model",
                };
                let error = anyhow::Error::from(error);
                bail!("cannot download {file} of {id} ({}); {remedy}", error.root_cause())
            }
        }
    }

    fn fetch(&self, file: &str, only_cached: bool, arrivals: Sender<[u64; 2]>) -> Result<PathBuf, HFError> {
        let (owner, name) = hf_hub::split_id(&self.id);
        let repository = self.client.model(owner, name);
        repository.download_file().filename(file).local_files_only(only_cached).progress(Arrivals(arrivals)).send()
    }

    /// The client has no timeout, so it works on a thread that is left behind if nothing arrives.
    fn fetch_watched(&self, file: &str) -> Result<Result<PathBuf, HFError>> {
        let seconds =
            std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok()).unwrap_or(PATIENCE);
        let ((sender, arrivals), repository, name) = (mpsc::channel(), self.clone(), file.to_owned());
        let download = std::thread::Builder::new().spawn(move || repository.fetch(&name, false, sender))?;
        let (mut arrived, mut since) = (0, Instant::now());
        while !download.is_finished() {
            if let Ok([done, total]) = arrivals.recv_timeout(Duration::from_millis(20)) {
                since = if std::mem::replace(&mut arrived, done) == done { since } else { Instant::now() };
                if total >= SHOWN_BYTES {
                    self.progress.advance(Stage::Download, done as usize, total as usize);
                }
            }
            self.progress.check()?;
            if since.elapsed().as_secs() >= seconds {
                self.remove_cut_downloads(SystemTime::now() - since.elapsed());
                bail!(
                    "nothing of {file} of {} has arrived for {seconds} s; check the network and try again, or raise HF_HUB_DOWNLOAD_TIMEOUT",
                    self.id
                );
            }
        }
        download.join().map_err(|_| anyhow::anyhow!("the download of {file} failed within the hub's client"))
    }

    /// The client neither resumes nor removes a cut download, which may be what filled the disk.
    fn remove_cut_downloads(&self, started: SystemTime) {
        let blobs = hf_hub::resolve_cache_dir().join(format!("models--{}/blobs", self.id.replace('/', "--")));
        // File times come from a coarser clock, which can lag.
        let started = started - Duration::from_secs(2);
        for entry in blobs.read_dir().into_iter().flatten().flatten() {
            let is_ours = entry.metadata().and_then(|metadata| metadata.modified()).is_ok_and(|time| time >= started);
            if is_ours && entry.path().extension().is_some_and(|extension| extension == "incomplete") {
                // The download's own error is the one to report.
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }
}

/// Passes on the bytes that have arrived, and the bytes in all.
struct Arrivals(Sender<[u64; 2]>);

impl ProgressHandler for Arrivals {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                files.first().map_or((0, 0), |file| (file.bytes_completed, file.total_bytes))
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. }) => {
                (*bytes_completed, *total_bytes)
            }
            _ => return,
        };
        // No one listens once the download has been given up.
        let _ = self.0.send([done, total]);
    }
}
