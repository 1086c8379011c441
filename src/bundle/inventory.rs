//! What the cache holds, whose each part is, and whether it could be made again.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::component::Sources;
use super::manifest_file::ManifestFile;
use super::names::{self, DENOISER, MANIFEST, PACKED, SOURCES_EXTENSION};
use super::opened::Bundle;
use super::tables::TABLES;
use super::{cache, derived};
use crate::files::{self, FileStamp};

/// The file in a cached bundle that has the stamps of its sources as they were when it was made.
const STAMPS: &str = "stamps";
/// The owner of files that an earlier release has left.
const UNKNOWN_OWNER: &str = "unknown";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Bundle,
    /// A pack, a program, an engine or trajectories.
    Derived,
    Table,
}

/// The state of the checkpoint that an item was made from. They are in order of how much they protect it, and a file
/// that several bundles share has the greatest of theirs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// It has been saved again, so this will never be asked for.
    Changed,
    Present,
    /// Its drive may be unplugged.
    Missing,
}

pub struct Item {
    pub path: PathBuf,
    pub kind: Kind,
    /// The names of the models that need it. The first has used it last.
    pub owners: Vec<String>,
    /// Those of a bundle's components, or the one that a file is made from.
    pub tags: Vec<String>,
    pub bytes: u64,
    pub last_used: SystemTime,
    pub source: Source,
    pub is_in_use: bool,
}

/// Everything but notes, which are tiny, and what is still being written.
pub fn take() -> Result<Vec<Item>> {
    let root = cache::folder()?;
    let root = root.canonicalize().unwrap_or(root);
    let entries = |folder: &str| {
        let entries = root.join(folder).read_dir().into_iter().flatten().flatten();
        entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')).map(|entry| entry.path())
    };
    let mut bundles: Vec<Item> = entries(cache::BUNDLES).map(|folder| bundle(folder, &root)).collect();
    bundles.sort_by_key(|bundle| std::cmp::Reverse(bundle.last_used));
    let derived = entries(PACKED).chain(entries(cache::TRAJECTORIES)).map(|path| file(path, Kind::Derived, &bundles));
    let tables = entries(TABLES).map(|path| file(path, Kind::Table, &bundles));
    let mut items: Vec<Item> = derived.chain(tables).collect();
    items.extend(bundles);
    Ok(items)
}

/// Lets [`take`] tell later whether the sources of a bundle that is being made for the cache have changed.
pub fn record_stamps(bundle: &Bundle) -> Result<()> {
    let mut stamps = BTreeMap::new();
    for path in sources(bundle.folder()) {
        stamps.insert(path.clone(), FileStamp::of(&path.metadata()?));
    }
    files::write_bytes(&bundle.folder().join(STAMPS), serde_json::to_vec(&stamps)?)
}

fn bundle(folder: PathBuf, root: &Path) -> Item {
    let manifest = ManifestFile::read(&folder).ok().map(|stored| stored.manifest);
    let components = manifest.iter().flat_map(|manifest| manifest.components.values());
    Item {
        kind: Kind::Bundle,
        tags: components.map(|info| derived::tag(&info.weights_hash)).collect(),
        owners: vec![manifest.map_or(UNKNOWN_OWNER.into(), |manifest| owner(manifest.name, &folder, root))],
        bytes: bytes(&folder),
        last_used: modified(&folder.join(MANIFEST)),
        source: source_state(&folder, root),
        is_in_use: is_locked(&folder.join(MANIFEST)),
        path: folder,
    }
}

/// Many checkpoints are called `model.safetensors`, so one that is not on the hub is known by its path.
fn owner(name: String, folder: &Path, root: &Path) -> String {
    let list = files::read_json(&folder.join(names::sources_file(DENOISER))).and_then(files::parse);
    let outside: Vec<PathBuf> =
        list.into_iter().flat_map(Sources::into_values).filter(|path| !path.starts_with(root)).collect();
    let named = outside.iter().flat_map(|path| path.ancestors()).find(|path| path.ends_with(&name));
    // A link has another name than the file that it leads to.
    let path = named.or(outside.first().map(PathBuf::as_path)).filter(|_| !name.contains('/'));
    path.map_or(name, |path| path.to_string_lossy().into())
}

fn file(path: PathBuf, kind: Kind, bundles: &[Item]) -> Item {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let tag = derived::tag(name.split('-').next().unwrap_or_default());
    let users: Vec<&Item> = bundles.iter().filter(|bundle| bundle.tags.contains(&tag)).collect();
    let mut owners: Vec<String> = users.iter().flat_map(|bundle| bundle.owners.clone()).collect();
    if owners.is_empty() {
        owners.push(cache::recall_owner(&tag).unwrap_or(UNKNOWN_OWNER.into()));
    }
    Item {
        kind,
        owners,
        tags: vec![tag],
        bytes: bytes(&path),
        last_used: modified(&path),
        source: users.iter().map(|bundle| bundle.source).max().unwrap_or(Source::Present),
        // A session that is short of memory closes one network's pack while it runs another.
        is_in_use: is_locked(&path) || users.iter().any(|bundle| bundle.is_in_use),
        path,
    }
}

/// They are read without the manifest, which a later release may have written.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let lists = paths.filter(|path| path.extension().is_some_and(|extension| extension == SOURCES_EXTENSION));
    lists
        .filter_map(|list| files::read_json(&list).and_then(files::parse).ok())
        .flat_map(Sources::into_values)
        .collect()
}

fn source_state(folder: &Path, root: &Path) -> Source {
    let stamps = std::fs::read(folder.join(STAMPS)).ok();
    let stamps: BTreeMap<PathBuf, FileStamp> =
        stamps.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default();
    let state = |path: PathBuf| match path.metadata() {
        // Another cached bundle is made again along with this one.
        _ if path.starts_with(root) => Source::Present,
        Err(_) => Source::Missing,
        Ok(metadata) if stamps.get(&path).is_some_and(|&stamp| stamp != FileStamp::of(&metadata)) => Source::Changed,
        Ok(_) => Source::Present,
    };
    let states: Vec<Source> = sources(folder).into_iter().map(state).collect();
    [Source::Missing, Source::Changed].into_iter().find(|state| states.contains(state)).unwrap_or(Source::Present)
}

/// The bytes of a file, or of all that a folder holds.
pub fn bytes(path: &Path) -> u64 {
    let files = walkdir::WalkDir::new(path).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum()
}

fn modified(path: &Path) -> SystemTime {
    path.metadata().and_then(|metadata| metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
}

impl Item {
    pub fn remove(&self) -> std::io::Result<()> {
        if self.path.is_dir() { std::fs::remove_dir_all(&self.path) } else { std::fs::remove_file(&self.path) }
    }
}
