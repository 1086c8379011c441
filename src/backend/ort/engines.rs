//! Where TensorRT's engines are kept. One takes minutes to build, and fits only the weights, the
//! shape, the precision and the library that it was built with.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::bundle::{Component, PACKED, cache, files};

/// Written last, so that an engine cut short by a power failure is never loaded.
const COMPLETE: &str = "complete";

pub struct EngineFolder {
    pub path: PathBuf,
    /// Held while the engine is being built.
    building: Option<File>,
}

/// The folder's name. ONNX Runtime names the files within it by GPU and TensorRT version.
pub fn name(network: &Component, settings: &str) -> Result<String> {
    Ok(format!("tensorrt-{}", cache::key(&[network.hash.as_bytes(), &network.graph_bytes()?, settings.as_bytes()])))
}

impl EngineFolder {
    /// The finished folder in the bundle or in the cache, or else an empty one in the cache.
    pub fn find(bundle: &Path, name: &str) -> Result<Self> {
        let in_bundle = bundle.join(PACKED).join(name);
        if in_bundle.join(COMPLETE).exists() {
            return Ok(Self { path: in_bundle, building: None });
        }
        let in_cache = cache::folder().and_then(|folder| Self::within(&folder.join(PACKED), name));
        in_cache.context(
            "there is nowhere to keep a TensorRT engine; `fewstep export --pack-tensorrt` stores one in the bundle",
        )
    }

    /// The finished folder of this name in `parent`, or else an empty one.
    pub fn within(parent: &Path, name: &str) -> Result<Self> {
        let path = parent.join(name);
        let is_complete = || path.join(COMPLETE).exists();
        let lock = (!is_complete()).then(|| cache::lock(parent)).transpose()?;
        let building = lock.filter(|_| !is_complete());
        if building.is_some() {
            let emptied = if path.exists() { std::fs::remove_dir_all(&path) } else { Ok(()) };
            emptied.and_then(|()| std::fs::create_dir(&path)).with_context(|| files::cannot_write(&path))?;
        }
        Ok(Self { path, building })
    }

    pub fn needs_building(&self) -> bool {
        self.building.is_some()
    }

    /// Marks the engine as whole, once it has run.
    pub fn finish(self) -> Result<()> {
        if !self.needs_building() {
            return Ok(());
        }
        for entry in self.path.read_dir()? {
            File::open(entry?.path())?.sync_all()?;
        }
        files::write_whole(&self.path.join(COMPLETE), |_| Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_engine_is_reused() {
        let parent = tempfile::tempdir().unwrap();
        let open = || EngineFolder::within(parent.path(), "tensorrt-a").unwrap();
        let engine = open().path.join("model.engine");
        std::fs::write(&engine, "cut short").unwrap();

        let second = open();
        assert!(second.needs_building() && !engine.exists());
        std::fs::write(&engine, "whole").unwrap();
        second.finish().unwrap();
        assert!(!open().needs_building() && engine.exists());
    }
}
