//! The `*.index.json` that diffusers and transformers write beside a network's shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::files;

#[derive(Deserialize)]
struct ShardIndex {
    /// The file that holds each tensor.
    weight_map: BTreeMap<String, String>,
}

/// The files that an index names, each once and in order. They lie in the index's own folder.
pub fn shard_names(index: &Path) -> Result<Vec<String>> {
    let path = index.display();
    let ShardIndex { weight_map } = serde_json::from_str(&files::read_text(index)?)
        .with_context(|| format!("{path} is not an index of shards; fetch it again"))?;
    let names: BTreeSet<String> = weight_map.into_values().collect();
    ensure!(!names.is_empty(), "{path} names no shards; fetch it again");
    for name in &names {
        let is_beside_index = Path::new(name).file_name() == Some(name.as_ref()) && !name.contains('\\');
        ensure!(is_beside_index, "{path} names the shard {name:?}, which is outside its folder; use another copy");
    }
    Ok(names.into_iter().collect())
}
