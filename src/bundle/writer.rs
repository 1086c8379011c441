//! Writes a bundle one tensor at a time. It takes its name only when it is whole.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use prost::Message;
use tempfile::TempDir;
use tract_onnx::pb::{ModelProto, TensorProto};

use super::manifest::FORMAT_VERSION;
use super::weights::WeightsHash;
use super::{Bundle, GRAPH, MANIFEST, Manifest, WEIGHTS, files, onnx};
use crate::process::ScheduleConfig;

/// Each tensor starts on a cache line.
const ALIGNMENT: usize = 64;

pub struct BundleWriter {
    destination: PathBuf,
    staging: TempDir,
    weights: File,
    offset: usize,
    parameters: usize,
    hash: WeightsHash,
}

impl BundleWriter {
    pub fn new(destination: &Path) -> Result<Self> {
        let create = || -> std::io::Result<Self> {
            std::fs::create_dir_all(files::parent(destination))?;
            let staging = tempfile::Builder::new().prefix(files::PARTIAL).tempdir_in(files::parent(destination))?;
            let weights = File::create(staging.path().join(WEIGHTS))?;
            Ok(Self {
                destination: destination.into(),
                staging,
                weights,
                offset: 0,
                parameters: 0,
                hash: WeightsHash::default(),
            })
        };
        create().with_context(|| files::cannot_write(destination))
    }

    /// Stores a tensor, and returns the initialiser that refers to it.
    pub fn add(&mut self, name: &str, shape: &[usize], values: &[f32]) -> Result<TensorProto> {
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            bail!(
                "tensor `{name}` holds {value}; the weights are damaged or their training diverged, so use another checkpoint"
            );
        }
        let tensor = onnx::external_tensor(name, shape, WEIGHTS, self.offset);
        let bytes: &[u8] = bytemuck::cast_slice(values);
        let padding = &[0; ALIGNMENT][..bytes.len().next_multiple_of(ALIGNMENT) - bytes.len()];
        let written = self.weights.write_all(bytes).and_then(|()| self.weights.write_all(padding));
        written.with_context(|| files::cannot_write(&self.destination))?;
        self.offset += bytes.len() + padding.len();
        self.parameters += values.len();
        self.hash.add(name, values);
        Ok(tensor)
    }

    /// Writes the graph and the manifest. The bundle is still under its temporary name.
    pub fn describe(
        &self,
        model: &ModelProto,
        name: &str,
        sample_shape: [usize; 3],
        size_multiple: Option<usize>,
        schedule: ScheduleConfig,
    ) -> Result<Bundle> {
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            name: name.into(),
            sample_shape,
            size_multiple,
            parameters: self.parameters,
            weights_hash: self.hash.finish(),
            schedule,
        };
        manifest.check()?;
        self.weights.sync_all().with_context(|| files::cannot_write(&self.destination))?;
        let folder = self.staging.path();
        files::write_whole(&folder.join(GRAPH), |file| Ok(file.write_all(&model.encode_to_vec())?))?;
        files::write_whole(&folder.join(MANIFEST), |file| {
            Ok(writeln!(file, "{}", serde_json::to_string_pretty(&manifest)?)?)
        })?;
        Ok(Bundle { folder: folder.into(), manifest })
    }

    /// Gives the described bundle its name. Only an empty folder is replaced.
    pub fn finish(mut self) -> Result<Bundle> {
        std::fs::rename(self.staging.path(), &self.destination)
            .with_context(|| files::cannot_write(&self.destination))?;
        self.staging.disable_cleanup(true);
        Bundle::open(&self.destination)
    }
}
