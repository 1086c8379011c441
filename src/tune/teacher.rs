//! Accurate trajectories of a model, solved once and kept in the cache.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use memmap2::Mmap;

use super::{GROUP, Metered, Subject};
use crate::bundle::{cache, checksum, files};
use crate::process::Level;
use crate::sampler::{Choices, Denoiser, Executor, Generator};
use crate::{Sampler, Spacing, Stage};

pub const STEPS: usize = 64;
/// Far from the seeds that people choose, and within the 32 bits that count.
const FIRST_SEED: u64 = 3_000_000_000;

pub struct Teacher {
    /// The level of each state. The last is the image.
    pub levels: Vec<Level>,
    /// For each group of seeds, `[state][seed][pixel]`, and then the checksum of each state.
    groups: Vec<Mmap>,
    image_len: usize,
    /// What images are clipped to before they are compared. Latents have no bound.
    pub bound: f32,
}

/// Writes down each input of a network.
struct Recorder<'a> {
    network: &'a mut dyn Denoiser,
    file: &'a mut dyn Write,
    checksums: Vec<u8>,
}

impl Recorder<'_> {
    fn record(&mut self, states: &[f32]) -> Result<()> {
        self.checksums.extend(checksum::fast(bytemuck::cast_slice(states)));
        Ok(self.file.write_all(bytemuck::cast_slice(states))?)
    }
}

impl Denoiser for Recorder<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.record(samples)?;
        self.network.predict(samples, timestep, predictions)
    }
}

/// Whether a group's file holds `count` states of `bytes` each, and their checksums.
fn is_intact(path: &Path, count: usize, bytes: usize) -> bool {
    let Ok(file) = files::map(path) else { return false };
    let Some((states, checksums)) = file.split_at_checked(count * bytes) else { return false };
    states.chunks(bytes).flat_map(checksum::fast).eq(checksums.iter().copied())
}

pub fn generators(trajectories: std::ops::Range<usize>) -> Vec<Generator> {
    trajectories.map(|number| Generator::new(FIRST_SEED + number as u64)).collect()
}

impl Teacher {
    /// At least `count` trajectories.
    pub fn load(subject: &mut Subject, count: usize) -> Result<Self> {
        let model = &mut *subject.model;
        let (_, plan) = Choices::stock(Sampler::Deis, Spacing::Quadratic, STEPS.min(model.schedule().len()))
            .plan(model.schedule())?;
        let levels: Vec<Level> = plan.levels.iter().copied().chain([model.schedule().at(0.0)]).collect();
        let (image_len, bound) =
            (model.sample_len(), if model.manifest().latent.is_some() { f32::INFINITY } else { 1.0 });
        let precision = model.network(if subject.guidance.is_empty() { GROUP } else { 1 }, None)?.precision();
        let text = (&model.manifest().text, subject.cfg_scale, &subject.prompts);
        let settings =
            format!("{precision} {STEPS} {:?} {:?} {text:?}", model.sample_shape(), model.schedule().config());
        let key = cache::key(&[
            model.manifest().weights_hash.as_bytes(),
            &model.bundle().denoiser().graph_bytes()?,
            settings.as_bytes(),
        ]);
        let folder = cache::folder()?.join(cache::TRAJECTORIES);
        let paths: Vec<_> = (0..count.div_ceil(GROUP)).map(|group| folder.join(format!("{key}-{group}.f32"))).collect();

        let _lock = cache::lock(&folder)?;
        let is_whole = |path: &Path| is_intact(path, levels.len(), 4 * GROUP * image_len);
        let missing: Vec<usize> = (0..paths.len()).filter(|&group| !is_whole(&paths[group])).collect();
        let mut network = Metered::new(subject, Stage::Solve, missing.len() * GROUP * plan.levels.len())?;
        let mut executor = Executor::new(&plan, image_len, GROUP);
        for group in missing {
            files::write_whole(&paths[group], |file| {
                let mut recorder = Recorder { network: &mut network, file, checksums: Vec::new() };
                let mut generators = generators(group * GROUP..(group + 1) * GROUP);
                let images = executor.run(&mut recorder, &mut generators, |_| Ok(()))?;
                recorder.record(images)?;
                Ok(recorder.file.write_all(&recorder.checksums)?)
            })?;
        }
        Ok(Self { groups: paths.iter().map(|path| files::map(path)).collect::<Result<_>>()?, levels, image_len, bound })
    }

    /// The position of the finished images among the states.
    pub fn end(&self) -> usize {
        self.levels.len() - 1
    }

    /// The position of the evaluation that is nearest to `time`.
    pub fn nearest(&self, time: f64) -> usize {
        let distance = |position: &usize| (self.levels[*position].index - time).abs();
        (0..self.end()).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
    }

    pub fn state(&self, trajectory: usize, position: usize) -> &[f32] {
        let values: &[f32] = bytemuck::cast_slice(&self.groups[trajectory / GROUP]);
        &values[(position * GROUP + trajectory % GROUP) * self.image_len..][..self.image_len]
    }

    /// The first x̂₀, which is close to the mean of all images. The first step is DDIM's, and gives it away.
    pub fn first_estimate(&self, trajectory: usize) -> impl Iterator<Item = f32> {
        let [s, t] = [self.levels[0], self.levels[1]];
        let states = self.state(trajectory, 0).iter().zip(self.state(trajectory, 1));
        states.map(move |(&from, &to)| {
            ((f64::from(to) / t.sigma - f64::from(from) / s.sigma) / (1.0 / t.rho() - 1.0 / s.rho())) as f32
        })
    }

    /// An image's PSNR in dB against a trajectory's last state, for a range of −1 to 1.
    pub fn psnr(&self, image: &[f32], trajectory: usize) -> f64 {
        let clip = |value: &f32| value.clamp(-self.bound, self.bound);
        let squares: f64 = image
            .iter()
            .zip(self.state(trajectory, self.end()))
            .map(|(a, b)| f64::from(clip(a) - clip(b)).powi(2))
            .sum();
        10.0 * (4.0 * image.len() as f64 / squares.max(1e-12)).log10()
    }
}
