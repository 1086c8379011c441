//! A model's bundle, along with all that a user named to get it, from which a cached one can be made again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::model_source::ModelSource;
use crate::bundle::names::head_output;
use crate::bundle::{Assumption, Bundle, BundleCache, BundleWriter, Manifest, Storage};
use crate::checkpoint::adapter::AdapterSet;
use crate::checkpoint::{Checkpoint, Location};
use crate::error::{Field, message};
use crate::export::{REVISION, head, merge_adapters};
use crate::family::{self, AutoencoderFiles, ControlNetFiles, Untrained};
use crate::progress::Progress;
use crate::sampler::Variance;

/// What a model starts from.
#[derive(Clone)]
pub enum Base {
    /// A bundle, a checkpoint or a hub id.
    Model(PathBuf),
    Untrained(Untrained),
}

/// Each makes another bundle in the cache, which holds what has changed and refers to the rest.
#[derive(Clone)]
pub enum Change {
    Autoencoder(PathBuf),
    ControlNet(PathBuf),
    /// Training starts from weights that have the adapters in them. Requests leave adapters to the back end.
    MergedAdapters(AdapterSet),
    VarianceHead(Variance),
}

#[derive(Clone)]
pub struct ModelFiles {
    base: Base,
    changes: Vec<Change>,
    bundle: Bundle,
}

impl ModelFiles {
    /// Makes what the cache lacks, and what it has that turns out to be damaged.
    pub fn open(base: Base, changes: Vec<Change>, progress: &Progress) -> Result<Self> {
        let bundle = BundleCache::repairing(progress, |cache| open_all(&base, &changes, cache))?;
        Ok(Self { base, changes, bundle })
    }

    pub fn bundle(&self) -> &Bundle {
        &self.bundle
    }

    /// The same model with one more change.
    pub fn with(&self, change: Change, progress: &Progress) -> Result<Self> {
        let mut files = self.clone();
        files.bundle = files.repairing(progress, |bundle, cache| change.apply(bundle, cache))?;
        files.changes.push(change);
        Ok(files)
    }

    /// Calls `read` on the bundle, and again on a mended one if it finds damage in the cache.
    pub fn read<T>(&mut self, progress: &Progress, mut read: impl FnMut(&Bundle) -> Result<T>) -> Result<T> {
        self.repairing(progress, |bundle, _| read(bundle))
    }

    fn repairing<T>(
        &mut self,
        progress: &Progress,
        mut work: impl FnMut(&Bundle, &mut BundleCache) -> Result<T>,
    ) -> Result<T> {
        BundleCache::repairing(progress, |cache| {
            if cache.has_damage() {
                let remade = open_all(&self.base, &self.changes, cache)?;
                ensure!(remade.key()? == self.bundle.key()?, "the model's files have changed; load it again");
                self.bundle = remade;
            }
            work(&self.bundle, cache)
        })
    }
}

fn open_all(base: &Base, changes: &[Change], cache: &mut BundleCache) -> Result<Bundle> {
    let mut bundle = match base {
        Base::Model(model) => ModelSource::find(model)?.bundle(cache)?,
        Base::Untrained(network) => {
            let identity: [&[u8]; 3] = [&[REVISION], &network.config_text()?, &network.seed.to_le_bytes()];
            let progress = cache.progress();
            let folder = BundleCache::folder(&network.name(), &identity)?;
            cache.get(&folder, Storage::Refer, |writer| network.build(writer, progress))?
        }
    };
    for change in changes {
        bundle = change.apply(&bundle, cache)?;
    }
    Ok(bundle)
}

impl Change {
    fn apply(&self, base: &Bundle, cache: &mut BundleCache) -> Result<Bundle> {
        let progress = cache.progress();
        match self {
            Self::Autoencoder(name) => with_autoencoder(base, name, cache)
                .with_context(|| message!("cannot use ", Field::Vae, " ", name.display())),
            Self::MergedAdapters(adapters) => {
                derive(base, &adapters.key(), cache, |writer| merge_adapters(base, adapters, writer))
            }
            Self::ControlNet(name) => with_control_net(base, name, cache)
                .with_context(|| message!("cannot use ", Field::ControlNet, " ", name.display())),
            Self::VarianceHead(kind) => {
                derive(base, &head_output(*kind), cache, |writer| head::add(base, *kind, writer, progress))
            }
        }
    }

    /// Whether its files are on this machine.
    pub fn is_at_hand(&self) -> bool {
        match self {
            Self::Autoencoder(name) => {
                Location::parse(name).is_ok_and(|location| location.is_at_hand(&locate_autoencoder))
            }
            Self::ControlNet(name) => {
                let locate = |checkpoint: &Checkpoint| ControlNetFiles::read(checkpoint)?.locate_weights(checkpoint);
                Location::parse(name).is_ok_and(|location| location.is_at_hand(&locate))
            }
            Self::MergedAdapters(_) | Self::VarianceHead(_) => true,
        }
    }
}

/// The cached bundle that keeps all of `base` that `write` does not replace. `change` tells it from others.
fn derive(
    base: &Bundle,
    change: &str,
    cache: &mut BundleCache,
    write: impl FnOnce(&BundleWriter) -> Result<Manifest>,
) -> Result<Bundle> {
    let folder = BundleCache::folder(&base.manifest().name, &[&[REVISION], base.key()?.as_bytes(), change.as_bytes()])?;
    let storage = if base.is_in_training() { Storage::Copy } else { Storage::Refer };
    let derived = cache.get(&folder, storage, |writer| {
        let manifest = write(writer)?;
        writer.keep_rest(base, &manifest)?;
        Ok(manifest)
    })?;
    Ok(derived.holding(base))
}

fn locate_autoencoder(checkpoint: &Checkpoint) -> Result<()> {
    AutoencoderFiles::alone(checkpoint, 1.0)?.locate_weights(checkpoint)
}

fn with_autoencoder(base: &Bundle, name: &Path, cache: &mut BundleCache) -> Result<Bundle> {
    let progress = cache.progress();
    let mut manifest = base.manifest().clone();
    let has_own = manifest.latent.is_some();
    ensure!(has_own || manifest.lacks_autoencoder(), "this model works on pixels, so it has no autoencoder");
    manifest.assumed.retain(|assumption| *assumption != Assumption::MissingAutoencoder);
    let usual_scale = match &manifest.latent {
        // The tiny autoencoder's latents need no scaling, so its scale says nothing of a large one's.
        Some(own) if own.has_variance => own.scale,
        _ => family::of(&manifest)?.latent_scale(),
    };
    let checkpoint = Location::parse(name)?.fetch(progress, &locate_autoencoder)?;
    let autoencoder = AutoencoderFiles::alone(&checkpoint, usual_scale)?;
    let channels = autoencoder.latent_channels();
    let factor = autoencoder.factor();
    ensure!(
        channels == manifest.sample_shape[0] && (factor == manifest.factor() || !has_own),
        "its latents have {channels} channels at 1/{factor} of the size, which the model's do not"
    );
    derive(base, &checkpoint.identity()?, cache, |writer| {
        autoencoder.build(&checkpoint, &mut manifest, writer, progress)?;
        Ok(manifest)
    })
}

fn with_control_net(base: &Bundle, name: &Path, cache: &mut BundleCache) -> Result<Bundle> {
    let progress = cache.progress();
    let locate = |checkpoint: &Checkpoint| {
        let control_net = ControlNetFiles::read(checkpoint)?;
        control_net.check_fits(base)?;
        control_net.locate_weights(checkpoint)
    };
    let checkpoint = Location::parse(name)?.fetch(progress, &locate)?;
    let change = format!("control {}", checkpoint.identity()?);
    derive(base, &change, cache, |writer| {
        ControlNetFiles::read(&checkpoint)?.build(&checkpoint, base, writer, progress)
    })
}
