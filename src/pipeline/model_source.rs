//! Whatever a user names as a model, and the bundle that it becomes.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::bundle::names::MANIFEST;
use crate::bundle::{Bundle, BundleCache, Storage};
use crate::checkpoint::Location;
use crate::export::REVISION;
use crate::family;
use crate::progress::Progress;

pub enum ModelSource {
    Bundle(Box<Bundle>),
    Checkpoint(Location),
}

impl ModelSource {
    pub fn find(model: &Path) -> Result<Self> {
        let model = family::full_name(model);
        if model.join(MANIFEST).is_file() {
            Ok(Self::Bundle(Bundle::open(model)?.into()))
        } else {
            Ok(Self::Checkpoint(Location::parse(model)?))
        }
    }

    pub fn is_on_hub(&self) -> bool {
        matches!(self, Self::Checkpoint(Location::Hub(_)))
    }

    /// Where this model's bundle is, or will be once it is exported to the cache.
    pub fn bundle_folder(&self) -> Result<PathBuf> {
        let location = match self {
            Self::Bundle(bundle) => return Ok(bundle.folder().into()),
            Self::Checkpoint(location) => location,
        };
        let name = location.name();
        // A hub model is known by its id alone, so a warm start needs neither the hub nor its cache.
        let files = if self.is_on_hub() {
            String::new()
        } else {
            location.fetch(&Progress::default(), &family::locate)?.identity()?
        };
        BundleCache::folder(&name, &[&[REVISION], name.as_bytes(), files.as_bytes()])
    }

    /// Whether opening it would download nothing.
    pub fn is_at_hand(&self) -> bool {
        let is_exported =
            || self.bundle_folder().and_then(|folder| Bundle::open(&folder)).is_ok_and(|bundle| bundle.has_sources());
        match self {
            Self::Checkpoint(location) => !self.is_on_hub() || is_exported() || location.is_at_hand(&family::locate),
            Self::Bundle(_) => true,
        }
    }

    /// This model's bundle, exported to the cache on first use.
    pub fn bundle(&self, cache: &mut BundleCache) -> Result<Bundle> {
        let progress = cache.progress();
        match self {
            Self::Bundle(bundle) => Ok(Bundle::clone(bundle)),
            Self::Checkpoint(location) => {
                cache.get(&self.bundle_folder()?, Storage::Refer, |writer| family::build(location, writer, progress))
            }
        }
    }
}
