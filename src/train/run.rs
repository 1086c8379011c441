//! The loop: steps, and by the clock a look at the model and a checkpoint.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::data::Dataset;
use super::folder::RunFolder;
use super::log::Log;
use super::trainer::Trainer;
use super::{Training, checkpoint};
use crate::bundle::files;
use crate::pipeline::picture::{self, Grid};
use crate::pipeline::{Hooks, Pipeline};
use crate::{Interrupted, NotFinite, Request, Spacing, Stage};

const LOOK_EVERY: Duration = Duration::from_secs(60);
/// Training gets at least this many times as long as looking takes.
const LOOK_RATIO: u32 = 20;

/// Where a run has got to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Trained {
    /// The steps taken, which are all of them unless [`Training::stop_at`] says otherwise.
    pub steps: usize,
    /// The held-out loss before the first step.
    pub first_loss: f64,
    /// The held-out loss of the model that was written.
    pub last_loss: f64,
}

pub struct Run<'a> {
    model: Pipeline,
    training: &'a Training,
    trainer: Trainer<'a>,
    data: Dataset,
    folder: RunFolder,
    log: Log,
    recent_loss: f64,
    /// The step of the last checkpoint.
    saved: usize,
}

impl<'a> Run<'a> {
    pub fn resume(
        model: Pipeline,
        training: &'a Training,
        mut trainer: Trainer<'a>,
        data: Dataset,
        folder: RunFolder,
    ) -> Result<Self> {
        let mut recent_loss = 0.0;
        if folder.checkpoint().exists() {
            recent_loss = checkpoint::read(&folder.checkpoint(), &mut trainer.state)?;
            model.progress().note(&format!("resuming from step {}", trainer.state.step));
        }
        let saved = trainer.state.step;
        Ok(Self { log: Log::open(&folder.files(), saved), model, training, trainer, data, folder, recent_loss, saved })
    }

    pub fn complete(mut self) -> Result<Trained> {
        let (progress, total) = (self.model.progress().clone(), self.training.iterations);
        let mut next_look = if self.log.series[1].is_empty() { self.look()? } else { Instant::now() + LOOK_EVERY };
        let mut last_save = Instant::now();
        while self.trainer.state.step < self.training.stop_at.unwrap_or(total) {
            if let Err(interrupted) = progress.check() {
                self.save()?;
                return Err(
                    interrupted.context(format!("saved step {} of {total}; the same command resumes", self.saved))
                );
            }
            let loss = self.trainer.step(&mut self.data)?;
            let step = self.trainer.state.step;
            self.log.series[0].extend(loss.is_finite().then_some((step, loss)));
            // The mean of all steps at first, and later of about twenty.
            self.recent_loss += (loss - self.recent_loss) / step.clamp(1, 20) as f64;
            self.check(if step < 20 && loss.is_finite() { 0.0 } else { self.recent_loss })?;
            progress.advance(Stage::Train, step, total);
            progress.loss(self.recent_loss);
            if step < total && Instant::now() >= next_look {
                next_look = self.look()?;
            }
            if step < total && last_save.elapsed().as_secs_f64() >= self.training.checkpoint_every {
                self.save()?;
                last_save = Instant::now();
            }
        }
        let steps = self.trainer.state.step;
        self.look()?;
        let [first_loss, last_loss] =
            [self.log.series[1].first(), self.log.series[1].last()].map(|row| row.map_or(f64::NAN, |row| row.1));
        if steps < total {
            self.save()?;
        } else {
            self.folder.publish(&self.model, &mut self.trainer.state)?;
            self.folder.finish()?;
        }
        Ok(Trained { steps, first_loss, last_loss })
    }

    /// Ends the run if `loss` is far above where it began. The last checkpoint is left as it is.
    fn check(&self, loss: f64) -> Result<()> {
        let first = self.log.series[1].first().map_or(f64::INFINITY, |row| row.1);
        if loss.is_finite() && loss <= 3.0 * first + 0.3 {
            return Ok(());
        }
        self.log.write()?;
        bail!(
            "the loss has diverged to {loss:.3} at step {}; {} keeps the model of step {}, from which the same command with a lower --learning-rate goes on",
            self.trainer.state.step,
            self.training.output.display(),
            self.saved
        )
    }

    /// The held-out loss of the present step, measured once.
    fn measure(&mut self) -> Result<f64> {
        let step = self.trainer.state.step;
        if let Some(&(_, loss)) = self.log.series[1].last().filter(|row| row.0 == step) {
            return Ok(loss);
        }
        let loss = self.trainer.held_out_loss(&mut self.data)?;
        self.check(loss)?;
        self.log.series[1].push((step, loss));
        self.log.write().map(|()| loss)
    }

    fn save(&mut self) -> Result<()> {
        self.measure()?;
        checkpoint::write(&self.folder.checkpoint(), &self.trainer.state, self.recent_loss)?;
        self.saved = self.trainer.state.step;
        self.folder.publish(&self.model, &mut self.trainer.state)
    }

    /// Reports the held-out loss and draws samples. Returns when to do that again.
    fn look(&mut self) -> Result<Instant> {
        let (start, step, loss) = (Instant::now(), self.trainer.state.step, self.measure()?);
        self.model.progress().note(&format!("step {step} of {}: held-out loss {loss:.5}", self.training.iterations));
        // A head changes no prediction, and a network that has learnt nothing makes only noise.
        let is_telling = self.training.variance.is_none() && (step > 0 || self.training.from_scratch.is_none());
        if is_telling && picture::color_type(self.model.shape()[0]).is_some() {
            match self.draw_samples() {
                Err(error) if error.is::<NotFinite>() => {
                    self.model.progress().note(&format!("no samples at this step: {error}"))
                }
                // The loop saves before it stops.
                Err(error) if error.is::<Interrupted>() => {}
                result => result?,
            }
        }
        Ok(Instant::now() + LOOK_EVERY.max(LOOK_RATIO * start.elapsed()))
    }

    fn draw_samples(&mut self) -> Result<()> {
        const SIDE: usize = 512;
        let shape @ [_, height, width] = self.model.shape();
        let across = (SIDE / 2 / height.max(width)).clamp(1, 4);
        let mut request = Request { count: across * across, prompt: self.data.caption.clone(), ..Default::default() };
        if self.model.schedule().config().blur.is_none() {
            let usual =
                self.model.defaults(request.sampler).map_or(self.model.schedule().len(), |defaults| defaults.steps);
            // Naming the spacing passes over any solver that was fitted to the first weights.
            (request.spacing, request.steps) = (Some(Spacing::Trailing), Some(usual.min(12)));
        }
        let recipe = self.model.resolve(&request, false)?;
        let mut grid = Grid::new(request.count, shape, (SIDE / across / height.max(width)).max(1));
        self.model.follow(
            &recipe,
            &request,
            Hooks { stand_in: Some(&mut self.trainer), watcher: None },
            |number, image| {
                grid.place(number, image);
                Ok(())
            },
        )?;
        let (step, folder) = (self.trainer.state.step, self.folder.files());
        let path = folder.join(format!("samples-{step:06}.png"));
        files::write_whole(&path, |file| grid.write_png(file, &[])).context("cannot save the samples")
    }
}
