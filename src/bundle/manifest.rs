//! `fewstep.json`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::onnx::Signature;
use super::{PREDICTION, Role, SAMPLE, TIMESTEP, Written, files, head_output};
use crate::process::{Schedule, ScheduleConfig};
use crate::sampler::Variance;

const FORMAT_VERSION: u64 = 2;
const LONGEST_SIDE: usize = 4096;
const MOST_CHANNELS: usize = 1024;

/// What a bundle says about its model.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the bundle format.
    pub format_version: u64,
    /// The hub id, or the name of the file or folder, that the model came from.
    pub name: String,
    /// The channels, height and width of the images that it was trained on.
    pub sample_shape: [usize; 3],
    /// What a height or width must be a multiple of. Absent if the graph takes one size only.
    pub size_multiple: Option<usize>,
    /// The number of weights.
    pub parameters: usize,
    /// BLAKE3 of the weights' names and values.
    pub weights_hash: String,
    /// The forward process that it was trained on.
    pub schedule: ScheduleConfig,
    /// The variances that its denoiser has a head for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub variance_heads: Vec<Variance>,
}

impl Manifest {
    pub(crate) fn new(
        name: &str,
        sample_shape: [usize; 3],
        size_multiple: Option<usize>,
        denoiser: Written,
        schedule: ScheduleConfig,
    ) -> Self {
        Self {
            format_version: FORMAT_VERSION,
            name: name.into(),
            sample_shape,
            size_multiple,
            parameters: denoiser.parameters,
            weights_hash: denoiser.hash,
            schedule,
            variance_heads: Vec::new(),
        }
    }

    /// The oldest format that can say all this, so that as many releases as possible open the bundle.
    pub(super) fn oldest_format(&self) -> u64 {
        if self.schedule.blur.is_none() && self.variance_heads.is_empty() && self.hashes().count() == 1 {
            1
        } else {
            FORMAT_VERSION
        }
    }

    pub(super) fn hashes(&self) -> impl Iterator<Item = (Role, &str)> {
        [(Role::Denoiser, self.weights_hash.as_str())].into_iter()
    }

    /// Notes that one of its networks has been written anew.
    pub(crate) fn record(&mut self, _role: Role, written: Written) {
        (self.weights_hash, self.parameters) = (written.hash, written.parameters);
    }

    /// The denoiser's inputs and outputs for samples of `shape`.
    pub(crate) fn signature(&self, shape: [usize; 3], head: Option<Variance>) -> Signature {
        let outputs = [PREDICTION.to_owned()].into_iter().chain(head.map(head_output));
        Signature {
            inputs: vec![(SAMPLE.into(), shape.into()), (TIMESTEP.into(), Vec::new())],
            outputs: outputs.map(|name| (name, shape.into())).collect(),
        }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let fields = files::read_versioned(path, FORMAT_VERSION)?;
        let checked = || -> Result<Self> {
            let manifest: Self = files::parse(fields)?;
            manifest.check()?;
            Ok(manifest)
        };
        checked().with_context(|| {
            format!("{} is not a valid manifest; correct it or export the model again", path.display())
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(self.format_version > 0, "format_version is 0");
        let channels = self.sample_shape[0];
        ensure!(
            (1..=MOST_CHANNELS).contains(&channels),
            "the images have {channels} channels, but must have 1 to {MOST_CHANNELS}"
        );
        ensure!(blake3::Hash::from_hex(&self.weights_hash).is_ok(), "weights_hash is not 64 hexadecimal digits");
        for side in &self.sample_shape[1..] {
            self.check_side("the sample size", *side).map_err(anyhow::Error::msg)?;
        }
        Schedule::new(self.schedule.clone()).map(drop)
    }

    /// Whether the network can work at this height or width, which the message calls `subject`.
    pub(crate) fn check_side(&self, subject: &str, side: usize) -> Result<(), String> {
        let multiple = self.size_multiple.unwrap_or(1);
        if !(1..=LONGEST_SIDE).contains(&side) {
            Err(format!("{subject} is {side}, but must be from 1 to {LONGEST_SIDE}"))
        } else if !side.is_multiple_of(multiple) {
            Err(format!("{subject} is {side}, but this model needs a multiple of {multiple}"))
        } else {
            Ok(())
        }
    }
}
