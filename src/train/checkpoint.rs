//! The state of an unfinished run, as one file. `docs/training.md` specifies it.
//!
//! It is streamed and not mapped, which would hold a second copy of the state in memory.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::state::{State, TrainedTensor};
use crate::files;

const FORMAT_VERSION: u64 = 1;
const LONGEST_HEADER: u64 = 1 << 24;

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u64,
    step: usize,
    /// The mean loss of the last steps.
    recent_loss: f64,
    /// Each tensor's name and length.
    tensors: Vec<(String, usize)>,
}

fn lengths(state: &State) -> Vec<(String, usize)> {
    state.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.values.len())).collect()
}

pub fn write(path: &Path, state: &State, recent_loss: f64) -> Result<()> {
    let header = Header { format_version: FORMAT_VERSION, step: state.step, recent_loss, tensors: lengths(state) };
    let line = serde_json::to_string(&header)? + "\n";
    files::write_whole(path, |file| {
        let mut hasher = blake3::Hasher::new();
        let arrays = state.tensors.values().flat_map(TrainedTensor::arrays).map(bytemuck::cast_slice);
        for bytes in [line.as_bytes()].into_iter().chain(arrays) {
            hasher.update(bytes);
            file.write_all(bytes)?;
        }
        Ok(file.write_all(hasher.finalize().as_bytes())?)
    })?;
    files::sync_folder(files::parent(path)).with_context(|| files::cannot_write(path))
}

/// Restores `state`, and returns the recent loss.
pub fn read(path: &Path, state: &mut State) -> Result<f64> {
    let mut file = BufReader::new(files::open(path)?);
    let mut line = Vec::new();
    file.by_ref().take(LONGEST_HEADER).read_until(b'\n', &mut line)?;
    let damaged = || format!("{} is damaged; delete it to start the run again", path.display());
    let fields = serde_json::from_slice(&line).with_context(damaged)?;
    files::check_version(path, &fields, FORMAT_VERSION)?;
    let restore = || {
        let header: Header = files::parse(fields)?;
        ensure!(header.tensors == lengths(state), "its tensors are not this model's");
        let mut hasher = blake3::Hasher::new();
        hasher.update(&line);
        for values in state.tensors.values_mut().flat_map(TrainedTensor::arrays_mut) {
            file.read_exact(bytemuck::cast_slice_mut(values))?;
            hasher.update(bytemuck::cast_slice(values));
        }
        let mut checksum = [0; blake3::OUT_LEN];
        file.read_exact(&mut checksum)?;
        ensure!(hasher.finalize() == checksum, "its checksum is wrong");
        state.step = header.step;
        Ok(header.recent_loss)
    };
    restore().with_context(damaged)
}
