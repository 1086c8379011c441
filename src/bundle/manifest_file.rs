//! `fewstep.json`: the manifest, the hashes of the bundle's small files, and a checksum.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::{Map, Value};

use super::manifest::{FORMAT_VERSION, Manifest};
use super::migration;
use super::names::MANIFEST;
use crate::files::{self, checksum};

#[derive(Serialize)]
pub struct ManifestFile {
    #[serde(flatten)]
    pub manifest: Manifest,
    /// The BLAKE3 of each graph and each JSON file. Releases before 0.4.0 wrote none.
    pub files: BTreeMap<String, String>,
}

impl ManifestFile {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let fields = files::read_versioned(&path, FORMAT_VERSION)?;
        Self::parse(fields).with_context(|| {
            format!("{} is not a valid manifest; correct it, or copy or export the model again", path.display())
        })
    }

    fn parse(fields: Map<String, Value>) -> Result<Self> {
        checksum::verify(&fields)?;
        let hashes = fields.get("files").and_then(Value::as_object).cloned().unwrap_or_default();
        for name in hashes.keys() {
            ensure!(
                Path::new(name).file_name() == Some(name.as_ref()),
                "files names {name}, which is outside the folder"
            );
        }
        // Each format since the third has only added fields.
        let declares_ports = fields.get("format_version").and_then(Value::as_u64).is_some_and(|version| version >= 3);
        let manifest = if declares_ports { files::parse(fields)? } else { migration::upgrade(fields)? };
        manifest.check()?;
        Ok(Self { manifest, files: files::parse(hashes)? })
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let text = serde_json::to_string_pretty(&checksum::seal(self)?)?;
        files::write_bytes(&folder.join(MANIFEST), text + "\n")
    }
}
