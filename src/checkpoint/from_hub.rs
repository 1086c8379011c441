//! When the hub's cache is enough for a checkpoint, and when the hub must be asked.

use std::rc::Rc;

use anyhow::Result;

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

fn attempt(
    id: &str,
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
    let checkpoint = Checkpoint::on_hub(id, Box::new(lookup));
    locate(&checkpoint)?;
    Ok(checkpoint)
}

/// The checkpoint, with all the files that `locate` asks for. The hub's cache is used alone if it is whole.
pub fn fetch(id: &str, progress: &Progress, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
    let repository = Rc::new(Repository::new(id, progress)?);
    let is_usable = |cached: &Checkpoint| repository.is_sound() && !cached.lacks_usual.get();
    let Some(cached) = attempt(id, &repository, Access::CacheOnly, locate).ok().filter(is_usable) else {
        return attempt(id, &repository, Access::Download, locate);
    };
    if cached.lacking_rare.borrow().iter().all(|file| repository.knows(file)) {
        return Ok(cached);
    }
    repository.stay_at_cached_commit();
    match attempt(id, &repository, Access::CompleteConfigs, locate) {
        Err(error) if error.is::<Unreachable>() => Ok(cached),
        completed => completed,
    }
}

/// Whether the hub's cache has all that `locate` needs.
pub fn is_cached(id: &str, locate: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
    let repository = Repository::new(id, &Progress::default());
    repository.and_then(|repository| attempt(id, &Rc::new(repository), Access::CacheOnly, locate)).is_ok()
}
