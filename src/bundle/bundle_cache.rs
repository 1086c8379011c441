//! The bundles in the cache. Each is made on first use, and again when it turns out to be damaged.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::cache::{self, BUNDLES, Damaged};
use super::component_writer::Storage;
use super::manifest::Manifest;
use super::opened::Bundle;
use super::writer::BundleWriter;
use super::{eviction, inventory};
use crate::files::{self, PARTIAL};
use crate::progress::Progress;

/// Weights are checked only when they are read, so damage comes to light one bundle at a time. The longest chain is a
/// checkpoint, another autoencoder, and for training its adapters and a variance head.
const MOST_REPAIRS: usize = 4;

pub struct BundleCache<'a> {
    progress: &'a Progress,
    /// The folders to make again when they are next asked for.
    damaged: Vec<PathBuf>,
    has_grown: bool,
}

impl<'a> BundleCache<'a> {
    /// Where the bundle that is determined by `identity` is cached.
    pub fn folder(name: &str, identity: &[&[u8]]) -> Result<PathBuf> {
        let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '-' };
        let label: String = name.chars().take(48).map(plain).collect();
        Ok(cache::folder()?.join(BUNDLES).join(format!("{label}-{}", cache::key(identity))))
    }

    /// Runs `work`, and again each time that it finds a cached bundle [`Damaged`].
    pub fn repairing<T>(progress: &'a Progress, mut work: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let mut cache = Self { progress, damaged: Vec::new(), has_grown: false };
        for _ in 0..MOST_REPAIRS {
            let error = match work(&mut cache) {
                Ok(result) => {
                    // Only now is every bundle open that the work needs, with its claim to the packs of any orphan.
                    if cache.has_grown {
                        eviction::make_room(0, None);
                    }
                    return Ok(result);
                }
                Err(error) => error,
            };
            match error.downcast_ref::<Damaged>() {
                Some(damage) if !is_refusal(&error) => cache.damaged.push(damage.folder.clone()),
                _ => return Err(error),
            }
        }
        work(&mut cache)
    }

    pub fn progress(&self) -> &'a Progress {
        self.progress
    }

    /// Whether a bundle that is open must be asked for again.
    pub fn has_damage(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// The bundle in `folder`, which one process has `write` make if it is not there or is damaged.
    pub fn get(
        &mut self,
        folder: &Path,
        storage: Storage,
        write: impl FnOnce(&BundleWriter) -> Result<Manifest>,
    ) -> Result<Bundle> {
        let is_damaged = self.damaged.iter().any(|damaged| damaged == folder);
        if !is_damaged && let Ok(bundle) = Bundle::open(folder) {
            return Ok(bundle.into_cached());
        }
        let _lock = cache::lock(files::parent(folder))?;
        let mut old = None;
        if folder.exists() {
            // Another process may have made it while this one waited.
            match Bundle::open(folder) {
                Ok(bundle) if !is_damaged => return Ok(bundle.into_cached()),
                Err(error) if is_refusal(&error) => return Err(error),
                opened => old = opened.ok(),
            }
            let place = folder.display();
            self.progress.note(format!("{place} is damaged or has lost its source, so it is made again"));
        }
        let writer = BundleWriter::new(folder, storage)?;
        let new = writer.write_manifest(write(&writer)?)?;
        if let Some(old) = old {
            check_sources_unchanged(&old, &new)?;
        }
        inventory::record_stamps(&new)?;
        // The old one goes only now. If its source cannot be had, it may still run from its packs.
        discard(folder)?;
        self.damaged.retain(|damaged| damaged != folder);
        self.has_grown = true;
        Ok(writer.finish()?.into_cached())
    }
}

/// A file that is saved again has another date, and so another cached bundle. If the same files now give other
/// weights, they are damaged, and a bundle that was made from them would give wrong images.
fn check_sources_unchanged(old: &Bundle, new: &Bundle) -> Result<()> {
    for component in old.components() {
        let remade = new.component(&component.name)?;
        let sources = remade.sources()?;
        let has_same_sources = !sources.is_empty() && component.sources().is_ok_and(|old| old == sources);
        let paths: Vec<String> = sources.values().map(|path| path.display().to_string()).collect();
        ensure!(
            !has_same_sources || remade.info.weights_hash == component.info.weights_hash,
            "{} is damaged, since its weights have changed and its date has not; copy or download it again, or delete {} if the change is meant",
            paths.join(" or "),
            old.folder().display()
        );
    }
    Ok(())
}

/// Whether the system would not read a file, which says nothing about what it holds.
fn is_refusal(error: &anyhow::Error) -> bool {
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() != std::io::ErrorKind::NotFound)
}

/// Takes a bundle away in one step. The lock of the folder above it must be held.
fn discard(folder: &Path) -> Result<()> {
    if !folder.exists() {
        return Ok(());
    }
    let aside = folder.with_file_name(format!("{PARTIAL}damaged"));
    let removed = std::fs::rename(folder, &aside).and_then(|()| std::fs::remove_dir_all(&aside));
    removed.with_context(|| files::cannot_write(folder))
}
