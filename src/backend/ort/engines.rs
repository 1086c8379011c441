//! Where TensorRT's engines are kept. One takes minutes to build, and fits only the weights, the
//! shape, the precision and the library that it was built with.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::bundle::names::PACKED;
use crate::bundle::{Component, cache, derived};
use crate::error::{Field, message};
use crate::files::{self, checksum};

/// Holds the engines' checksum. It is written last, so that an engine cut short by a power failure is never loaded.
const COMPLETE: &str = "complete";

pub struct EngineFolder {
    pub path: PathBuf,
    /// Held while the engine is being built.
    build_lock: Option<File>,
}

/// The folder's name. ONNX Runtime names the files within it by GPU and TensorRT version.
pub fn folder_name(component: &Component, settings: &str) -> Result<String> {
    let key = cache::key(&[component.info.weights_hash.as_bytes(), &component.graph_bytes()?, settings.as_bytes()]);
    Ok(derived::name(component, &format!("tensorrt-{key}")))
}

/// The checksum of the engines in a folder. The timings beside them are written again at each start.
fn engines_checksum(folder: &Path) -> Result<[u8; 8]> {
    let mut engines: Vec<PathBuf> = folder.read_dir()?.flatten().map(|entry| entry.path()).collect();
    engines.retain(|path| path.extension().is_some_and(|extension| extension == "engine"));
    engines.sort();
    ensure!(!engines.is_empty(), "TensorRT has written no engine");
    let sums = engines.iter().map(|path| Ok(checksum::fast(&files::map(path)?))).collect::<Result<Vec<_>>>()?;
    Ok(checksum::fast(sums.as_flattened()))
}

fn is_complete(folder: &Path) -> bool {
    std::fs::read(folder.join(COMPLETE)).is_ok_and(|stored| engines_checksum(folder).is_ok_and(|sum| stored == sum))
}

impl EngineFolder {
    /// The finished folder in the bundle or in the cache, or else an empty one in the cache.
    pub fn find(bundle: &Path, name: &str) -> Result<Self> {
        let in_bundle = bundle.join(PACKED).join(name);
        if is_complete(&in_bundle) {
            return Ok(Self { path: in_bundle, build_lock: None });
        }
        let in_cache = cache::folder().and_then(|folder| Self::within(&folder.join(PACKED), name));
        in_cache.with_context(|| {
            message!(
                "there is nowhere to keep a TensorRT engine; ",
                Field::ExportPackTensorrt,
                " stores one in the bundle"
            )
        })
    }

    /// The finished folder of this name in `parent`, or else an empty one.
    pub fn within(parent: &Path, name: &str) -> Result<Self> {
        let path = parent.join(name);
        if is_complete(&path) {
            return Ok(Self { path, build_lock: None });
        }
        let lock = cache::lock(parent)?;
        // Another process may have built it while this one waited for the lock.
        if is_complete(&path) {
            return Ok(Self { path, build_lock: None });
        }
        if path.exists() {
            std::fs::remove_dir_all(&path).with_context(|| files::cannot_write(&path))?;
        }
        std::fs::create_dir(&path).with_context(|| files::cannot_write(&path))?;
        Ok(Self { path, build_lock: Some(lock) })
    }

    pub fn needs_building(&self) -> bool {
        self.build_lock.is_some()
    }

    /// Marks a new engine as whole if `start` can run it from its file. ONNX Runtime does not check its own write,
    /// so on a full disk the session that built the engine works although the file is truncated.
    pub fn finish<T>(self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let finished = || -> Result<T> {
            for entry in self.path.read_dir()? {
                File::open(entry?.path())?.sync_all()?;
            }
            let sum = engines_checksum(&self.path)?;
            let started = start()?;
            files::write_bytes(&self.path.join(COMPLETE), sum)?;
            Ok(started)
        };
        let result = finished();
        if result.is_err() {
            // It may be what filled the disk.
            let _ = std::fs::remove_dir_all(&self.path);
        }
        result.with_context(|| files::cannot_write(&self.path))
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
        second.finish(|| Ok(())).unwrap();
        assert!(!open().needs_building() && engine.exists());

        std::fs::write(&engine, "whale").unwrap();
        assert!(open().needs_building());
    }

    #[test]
    fn an_engine_that_is_missing_or_does_not_load_is_not_marked() {
        let parent = tempfile::tempdir().unwrap();
        let open = || EngineFolder::within(parent.path(), "tensorrt-a").unwrap();
        assert!(open().finish(|| Ok(())).is_err());
        let folder = open();
        std::fs::write(folder.path.join("model.engine"), "cut sho").unwrap();
        assert!(folder.finish(|| -> Result<()> { anyhow::bail!("cannot deserialise") }).is_err());
        assert!(open().needs_building());
    }
}
