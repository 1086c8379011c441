//! Accurate trajectories of a model, solved once and kept in the cache.
//!
//! A *position* numbers the states of a trajectory: 0 is the start noise, and [`Teacher::end`] is the image.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;

use super::guided_model::{GROUP_SIZE, GuidedModel};
use super::trajectory_file::TrajectoryFile;
use crate::bundle::tables::MOST_FITTED_STEPS;
use crate::bundle::{cache, derived};
use crate::process::{Level, Spacing};
use crate::progress::Stage;
use crate::sampler::{Executor, Generator, Plan, Sampler, SamplerConfig};

/// A student evaluates at some of the teacher's times, so even the longest must be left a choice.
const STEPS: usize = 2 * MOST_FITTED_STEPS;
/// Far from the seeds that people choose, and within the 32 bits that a generator uses.
const FIRST_SEED: u64 = 3_000_000_000;

pub struct Teacher {
    /// One for each position.
    levels: Vec<Level>,
    groups: Vec<TrajectoryFile>,
    shape: [usize; 3],
    /// What images are clipped to before they are compared. It is infinite for latents.
    clip_bound: f32,
}

/// The generators that give these trajectories' start noise.
pub fn generators(trajectories: Range<usize>) -> Vec<Generator> {
    trajectories.map(|trajectory| Generator::new(FIRST_SEED + trajectory as u64)).collect()
}

impl Teacher {
    /// At least `count` trajectories. Those that the cache lacks are solved now.
    pub fn load(model: &mut GuidedModel, count: usize) -> Result<Self> {
        let schedule = model.schedule();
        let shape = model.session.sample_shape();
        let config = SamplerConfig::stock(Sampler::Deis, Spacing::Quadratic, STEPS.min(schedule.len()));
        let plan = config.plan(schedule, shape, None)?.plan;
        let levels = [plan.levels(), &[schedule.at(0.0)]].concat();
        let clip_bound = if model.session.manifest().latent.is_some() { f32::INFINITY } else { 1.0 };
        let groups = cached_groups(model, &plan, count.div_ceil(GROUP_SIZE))?;
        Ok(Self { levels, groups, shape, clip_bound })
    }

    /// That of one state.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    pub fn image_len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The position of the finished images, which is also the number of evaluations.
    pub fn end(&self) -> usize {
        self.levels.len() - 1
    }

    pub fn level(&self, position: usize) -> Level {
        self.levels[position]
    }

    /// The position of the evaluation that is nearest to `time`.
    pub fn nearest_position(&self, time: f64) -> usize {
        let distance = |position: usize| (self.levels[position].index - time).abs();
        (0..self.end()).min_by(|&a, &b| distance(a).total_cmp(&distance(b))).unwrap_or(0)
    }

    pub fn state(&self, trajectory: usize, position: usize) -> &[f32] {
        self.groups[trajectory / GROUP_SIZE].state(trajectory % GROUP_SIZE, position)
    }

    /// The states of several trajectories, one after another.
    pub fn states(&self, trajectories: impl IntoIterator<Item = usize>, position: usize) -> Vec<f32> {
        trajectories.into_iter().flat_map(|trajectory| self.state(trajectory, position)).copied().collect()
    }

    pub fn image(&self, trajectory: usize) -> &[f32] {
        self.state(trajectory, self.end())
    }

    /// The first x̂₀, which is close to the mean of all images. It is not stored, but the first step is DDIM's, so it
    /// can be solved for from that step's two ends.
    pub fn first_estimate(&self, trajectory: usize) -> impl Iterator<Item = f32> {
        let s = self.levels[0];
        let t = self.levels[1];
        let ends = self.state(trajectory, 0).iter().zip(self.state(trajectory, 1));
        ends.map(move |(&from, &to)| {
            ((f64::from(to) / t.sigma - f64::from(from) / s.sigma) / (1.0 / t.rho() - 1.0 / s.rho())) as f32
        })
    }

    /// A value of an image as it counts in a comparison.
    pub fn clip(&self, value: f32) -> f32 {
        value.clamp(-self.clip_bound, self.clip_bound)
    }

    /// The mean PSNR, in decibels, of one image for each of these trajectories against the accurate one.
    pub fn mean_psnr(&self, images: &[f32], trajectories: Range<usize>) -> f64 {
        let count = trajectories.len();
        let pairs = images.chunks_exact(self.image_len()).zip(trajectories);
        pairs.map(|(image, trajectory)| self.psnr(image, trajectory)).sum::<f64>() / count as f64
    }

    fn psnr(&self, image: &[f32], trajectory: usize) -> f64 {
        /// Values range from −1 to 1.
        const SQUARED_RANGE: f64 = 4.0;
        let pairs = image.iter().zip(self.image(trajectory));
        let squared_error: f64 = pairs.map(|(&a, &b)| f64::from(self.clip(a) - self.clip(b)).powi(2)).sum();
        10.0 * (SQUARED_RANGE * image.len() as f64 / squared_error.max(1e-12)).log10()
    }
}

/// The files of the first `count` groups, after solving those that are missing or damaged.
fn cached_groups(model: &mut GuidedModel, plan: &Plan, count: usize) -> Result<Vec<TrajectoryFile>> {
    let image_len = model.session.sample_len();
    let steps = plan.levels().len();
    let key = cache_key(model)?;
    let folder = cache::folder()?.join(cache::TRAJECTORIES);
    let paths: Vec<PathBuf> = (0..count).map(|group| folder.join(format!("{key}-{group}.f32"))).collect();

    let _lock = cache::lock(&folder)?;
    let is_cached = |path| TrajectoryFile::open(path, image_len).is_ok_and(|file| file.is_intact(steps + 1));
    let missing: Vec<usize> = (0..count).filter(|&group| !is_cached(&paths[group])).collect();
    let mut denoiser = model.denoiser(Stage::Solve, missing.len() * GROUP_SIZE * steps)?;
    let mut executor = Executor::new(plan, None, image_len, GROUP_SIZE);
    for group in missing {
        let mut generators = generators(group * GROUP_SIZE..(group + 1) * GROUP_SIZE);
        TrajectoryFile::write(&paths[group], &mut executor, &mut denoiser, &mut generators)?;
    }
    paths.iter().map(|path| TrajectoryFile::open(path, image_len)).collect()
}

/// A key of all that the trajectories depend on.
fn cache_key(model: &mut GuidedModel) -> Result<String> {
    let precision = model.precision()?;
    let manifest = model.session.manifest();
    let mut weights: Vec<String> =
        manifest.components.iter().map(|(name, component)| format!("{name} {}", component.weights_hash)).collect();
    weights.extend(model.session.adapters_key());
    let graph = model.session.bundle().denoiser().graph_bytes()?;
    let sampling = format!("{precision} {STEPS} {:?} {:?}", model.session.sample_shape(), model.schedule().config());
    let guidance = format!("{:?} {}", model.cfg_scale, model.conditioning_key());
    let key = cache::key(&[weights.join(" ").as_bytes(), &graph, sampling.as_bytes(), guidance.as_bytes()]);
    Ok(derived::name(model.session.bundle().denoiser(), &key))
}
