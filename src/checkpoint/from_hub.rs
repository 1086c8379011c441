//! When the hub's cache is enough for a checkpoint, and when the hub must be asked.

use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};

use super::hub_name::HubName;
use super::lookup::Checkpoint;
use crate::bundle::hub::{Repository, Unreachable};
use crate::progress::Progress;

#[derive(Clone, Copy)]
enum Access {
    CacheOnly,
    /// Whichever weights the cache has will serve, but the hub is asked for configs that it lacks.
    CompleteConfigs,
    Download,
}

fn open(name: &HubName, progress: &Progress) -> Result<Repository> {
    Repository::new(&name.repository, &name.revision, progress)
}

fn attempt(
    name: &HubName,
    repository: &Rc<Repository>,
    access: Access,
    locate: &dyn Fn(&Checkpoint) -> Result<()>,
) -> Result<Checkpoint> {
    let repository = Rc::clone(repository);
    let lookup = move |file: &str| match access {
        Access::CacheOnly => Ok(repository.cached(file)),
        Access::CompleteConfigs => match repository.cached(file) {
            None if file.ends_with(".json") => repository.download(file),
            found => Ok(found),
        },
        Access::Download => repository.download(file),
    };
    let folder = name.clone();
    let checkpoint = Checkpoint::on_hub(&name.to_string(), Box::new(move |file| lookup(&folder.path_of(file))));
    locate(&checkpoint)?;
    Ok(checkpoint)
}

/// The checkpoint, with all the files that `locate` asks for. The hub's cache is used alone if it is whole.
pub fn fetch(name: &HubName, progress: &Progress, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
    let repository = Rc::new(open(name, progress)?);
    let is_usable = |cached: &Checkpoint| repository.is_sound() && !cached.lacks_usual.get();
    let Some(cached) = attempt(name, &repository, Access::CacheOnly, locate).ok().filter(is_usable) else {
        return attempt(name, &repository, Access::Download, locate);
    };
    if cached.lacking_rare.borrow().iter().all(|file| repository.knows(&name.path_of(file))) {
        return Ok(cached);
    }
    repository.stay_at_cached_commit();
    match attempt(name, &repository, Access::CompleteConfigs, locate) {
        Err(error) if error.is::<Unreachable>() => Ok(cached),
        completed => completed,
    }
}

/// Whether the hub's cache has all that `locate` needs.
pub fn is_cached(name: &HubName, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
    let repository = open(name, &Progress::default());
    repository.and_then(|repository| attempt(name, &Rc::new(repository), Access::CacheOnly, locate)).is_ok()
}

/// Where one file of a repository lies in the hub's cache. It is the link in a snapshot, which has the file's name.
pub fn fetch_file(name: &HubName, file: &str, progress: &Progress) -> Result<PathBuf> {
    let repository = open(name, progress)?;
    if let Some(path) = repository.cached(file) {
        return Ok(path);
    }
    let downloaded =
        repository.download(file).with_context(|| format!("{name} does not exist here, and cannot be fetched"))?;
    downloaded.with_context(|| {
        format!("{} has no {file} at the revision {}; check the file's name on the hub", name.repository, name.revision)
    })
}

pub fn is_file_cached(name: &HubName, file: &str) -> bool {
    open(name, &Progress::default()).is_ok_and(|repository| repository.cached(file).is_some())
}
