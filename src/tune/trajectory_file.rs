//! The file in the cache that holds one group's trajectories.
//!
//! It is `[position][trajectory][value]` in native `f32`, and then a checksum for each position.

use std::io::Write;
use std::path::Path;

use anyhow::Result;

use super::guided_model::GROUP_SIZE;
use crate::files::{self, MappedFile, checksum};
use crate::sampler::{Denoiser, Executor, Generator};

pub struct TrajectoryFile {
    file: MappedFile,
    image_len: usize,
}

impl TrajectoryFile {
    /// Maps the file without checking it.
    pub fn open(path: &Path, image_len: usize) -> Result<Self> {
        Ok(Self { file: files::map(path)?, image_len })
    }

    /// Solves one trajectory for each of a group's generators, and writes each state as it is reached.
    pub fn write(
        path: &Path,
        executor: &mut Executor,
        denoiser: &mut dyn Denoiser,
        generators: &mut [Generator],
    ) -> Result<()> {
        files::write_whole(path, |file| {
            let mut recorder = Recorder { denoiser, file, checksums: Vec::new() };
            let images = executor.run(&mut recorder, generators, |_| Ok(()))?;
            recorder.record(images)?;
            Ok(recorder.file.write_all(&recorder.checksums)?)
        })
    }

    /// Whether it holds this many positions, and each matches its checksum.
    pub fn is_intact(&self, positions: usize) -> bool {
        let position_bytes = GROUP_SIZE * self.image_len * size_of::<f32>();
        let Some((states, checksums)) = self.file.split_at_checked(positions * position_bytes) else { return false };
        states.chunks(position_bytes).flat_map(checksum::fast).eq(checksums.iter().copied())
    }

    pub fn state(&self, place_in_group: usize, position: usize) -> &[f32] {
        let values: &[f32] = bytemuck::cast_slice(&self.file[..]);
        &values[(position * GROUP_SIZE + place_in_group) * self.image_len..][..self.image_len]
    }
}

/// A denoiser that writes each of its inputs to a file.
struct Recorder<'a> {
    denoiser: &'a mut dyn Denoiser,
    file: &'a mut dyn Write,
    checksums: Vec<u8>,
}

impl Recorder<'_> {
    fn record(&mut self, states: &[f32]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(states);
        self.checksums.extend(checksum::fast(bytes));
        Ok(self.file.write_all(bytes)?)
    }
}

impl Denoiser for Recorder<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.record(samples)?;
        self.denoiser.predict(samples, timestep, predictions)
    }
}
