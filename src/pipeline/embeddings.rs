//! The textual inversions that a model is loaded with.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::checkpoint::embedding::{self, Embedding};
use crate::checkpoint::{Location, TensorFile};
use crate::error::{Field, message};
use crate::family::{self, Family};
use crate::progress::Progress;

pub fn open(names: &[PathBuf], family: &dyn Family, progress: &Progress) -> Result<Vec<Embedding>> {
    let mut embeddings: Vec<Embedding> = Vec::new();
    for name in names {
        let open_new = || {
            ensure!(family.takes_prompt(), "this model takes no prompt");
            let embedding = open_one(name, progress)?;
            let stem = embedding.names[0].to_lowercase();
            let is_new = embeddings.iter().all(|other| other.names[0].to_lowercase() != stem);
            ensure!(is_new, "another is called `{stem}` too; rename one of the files");
            Ok(embedding)
        };
        embeddings.push(open_new().with_context(|| message!("cannot use ", Field::Embeddings, " ", name.display()))?);
    }
    Ok(embeddings)
}

fn open_one(name: &Path, progress: &Progress) -> Result<Embedding> {
    let path = Location::parse(name)?.fetch_file(progress)?;
    ensure!(!path.is_dir(), "it is a folder; name the file in it");
    let file = TensorFile::open(&path)?;
    ensure!(embedding::is_embedding(&file), family::misplaced(&file, "a textual inversion"));
    Embedding::read(&file, &path)
}

/// Whether opening it would download nothing.
pub fn is_at_hand(name: &Path) -> bool {
    Location::parse(name).is_ok_and(|location| location.is_at_hand(&|_| Ok(())))
}
