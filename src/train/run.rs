//! The loop: steps, and by the clock a validation and a checkpoint.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::checkpoint;
use super::data::Dataset;
use super::folder::RunFolder;
use super::log::{Log, Point};
use super::mode::Mode;
use super::options::Training;
use super::trainer::Trainer;
use crate::error::{Field, Interrupted, NotFinite, message};
use crate::files;
use crate::picture::{self, Grid};
use crate::pipeline::{Request, Session};
use crate::process::Spacing;
use crate::progress::Stage;

const VALIDATE_EVERY: Duration = Duration::from_secs(60);
/// Training gets at least this many times as long as validation takes.
const TRAINING_OVER_VALIDATION: u32 = 20;
/// The steps that the recent loss is the mean of.
const RECENT_STEPS: usize = 20;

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
    session: Session,
    training: &'a Training,
    trainer: Trainer<'a>,
    data: Dataset,
    folder: RunFolder,
    log: Log,
    recent_loss: f64,
    /// The step of the last checkpoint.
    saved_step: usize,
}

impl<'a> Run<'a> {
    pub fn resume(
        session: Session,
        training: &'a Training,
        mut trainer: Trainer<'a>,
        data: Dataset,
        folder: RunFolder,
    ) -> Result<Self> {
        let mut recent_loss = 0.0;
        if folder.checkpoint().exists() {
            recent_loss = checkpoint::read(&folder.checkpoint(), &mut trainer.state)?;
            session.progress().note(format!("resuming from step {}", trainer.state.step));
        }
        let saved_step = trainer.state.step;
        let log = Log::open(&folder.files(), saved_step);
        Ok(Self { session, training, trainer, data, folder, log, recent_loss, saved_step })
    }

    fn step(&self) -> usize {
        self.trainer.state.step
    }

    pub fn complete(mut self) -> Result<Trained> {
        let total = self.training.iterations;
        let mut next_validation =
            if self.log.held_out.is_empty() { self.validate()? } else { Instant::now() + VALIDATE_EVERY };
        let mut last_save = Instant::now();
        while self.step() < self.training.stop_at.unwrap_or(total) {
            if let Err(interrupted) = self.session.progress().check() {
                self.save()?;
                let saved = self.saved_step;
                return Err(interrupted.context(format!("saved step {saved} of {total}; the same command resumes")));
            }
            self.take_step()?;
            if self.step() < total && Instant::now() >= next_validation {
                next_validation = self.validate()?;
            }
            if self.step() < total && last_save.elapsed().as_secs_f64() >= self.training.checkpoint_every {
                self.save()?;
                last_save = Instant::now();
            }
        }
        self.validate()?;
        let loss_of = |point: Option<&Point>| point.map_or(f64::NAN, |point| point.loss);
        let trained = Trained {
            steps: self.step(),
            first_loss: loss_of(self.log.held_out.first()),
            last_loss: loss_of(self.log.held_out.last()),
        };
        if trained.steps < total {
            self.save()?;
        } else {
            self.folder.publish(&self.session, &mut self.trainer.state)?;
            self.folder.finish()?;
        }
        Ok(trained)
    }

    fn take_step(&mut self) -> Result<()> {
        let loss = self.trainer.step(&mut self.data)?;
        let step = self.step();
        if loss.is_finite() {
            self.log.training.push(Point { step, loss });
        }
        self.recent_loss += (loss - self.recent_loss) / step.clamp(1, RECENT_STEPS) as f64;
        // The mean of only a few steps is too noisy to judge by.
        if step >= RECENT_STEPS || !loss.is_finite() {
            self.check_divergence(self.recent_loss)?;
        }
        self.session.progress().advance(Stage::Train, step, self.training.iterations);
        self.session.progress().loss(self.recent_loss);
        Ok(())
    }

    /// Ends the run if `loss` is far above where it began. The last checkpoint is left as it is.
    fn check_divergence(&self, loss: f64) -> Result<()> {
        let first = self.log.held_out.first().map_or(f64::INFINITY, |point| point.loss);
        if loss.is_finite() && loss <= 3.0 * first + 0.3 {
            return Ok(());
        }
        self.log.write()?;
        let step = self.step();
        let output = self.training.output.display();
        let saved = self.saved_step;
        bail!(message!(
            "the loss has diverged to {loss:.3} at step {step}; {output} keeps the model of step {saved}, from which the same command with a lower ",
            Field::LearningRate,
            " goes on"
        ))
    }

    /// The held-out loss of the present step, measured once.
    fn held_out_loss(&mut self) -> Result<f64> {
        let step = self.step();
        if let Some(point) = self.log.held_out.last().filter(|point| point.step == step) {
            return Ok(point.loss);
        }
        let loss = self.trainer.held_out_loss(&mut self.data)?;
        self.check_divergence(loss)?;
        self.log.held_out.push(Point { step, loss });
        self.log.write()?;
        Ok(loss)
    }

    fn save(&mut self) -> Result<()> {
        self.held_out_loss()?;
        checkpoint::write(&self.folder.checkpoint(), &self.trainer.state, self.recent_loss)?;
        self.saved_step = self.step();
        self.folder.publish(&self.session, &mut self.trainer.state)
    }

    /// Reports the held-out loss and draws samples. Returns when to do that again.
    fn validate(&mut self) -> Result<Instant> {
        let start = Instant::now();
        let step = self.step();
        let loss = self.held_out_loss()?;
        self.session.progress().note(format!("step {step} of {}: held-out loss {loss:.5}", self.training.iterations));
        let are_samples_telling = match self.trainer.state.mode {
            // A head changes no prediction, and a network that has learnt nothing makes only noise.
            Mode::VarianceHead(_) => false,
            Mode::FromScratch => step > 0,
            Mode::AllWeights | Mode::Lora { .. } => true,
        };
        let [channels, ..] = self.session.image_shape();
        if are_samples_telling
            && picture::can_hold(channels)
            && let Err(error) = self.draw_samples()
        {
            match error.downcast::<NotFinite>() {
                Ok(NotFinite(what)) => self.session.progress().note(message!("no samples at this step: ", what)),
                // The loop saves before it stops.
                Err(error) if error.is::<Interrupted>() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Instant::now() + VALIDATE_EVERY.max(TRAINING_OVER_VALIDATION * start.elapsed()))
    }

    fn draw_samples(&mut self) -> Result<()> {
        const SHEET_SIDE: usize = 512;
        const MOST_STEPS: usize = 12;
        let shape @ [_, height, width] = self.session.image_shape();
        let across = (SHEET_SIDE / 2 / height.max(width)).clamp(1, 4);
        let mut request = Request {
            count: across * across,
            plain_prompt: self.data.caption.is_some(),
            prompt: self.data.caption.clone(),
            ..Default::default()
        };
        let model = self.session.model();
        if model.schedule.config().blur.is_none() {
            let usual = model.defaults(request.sampler).map_or(model.schedule.len(), |defaults| defaults.steps);
            request.steps = Some(usual.min(MOST_STEPS));
            // Naming the spacing passes over any solver that was fitted to the first weights.
            request.spacing = Some(Spacing::Trailing);
        }
        let resolved = self.session.resolve(&request)?;
        self.session.release_encoders();
        let mut grid = Grid::new(request.count, shape, (SHEET_SIDE / across / height.max(width)).max(1));
        self.session.run_on(Some(&mut self.trainer), &resolved, None, |number, image| {
            grid.place(number, image);
            Ok(())
        })?;
        let path = self.folder.files().join(format!("samples-{:06}.png", self.step()));
        files::write_whole(&path, |file| grid.write_png(file, &[])).context("cannot save the samples")
    }
}
