//! How the library tells its caller what it is doing. It prints nothing itself.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;

use crate::error::{Interrupted, Message, Spelling};

/// A part of the work that takes long enough to show.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Fetching a checkpoint, counted in bytes.
    Download,
    /// Writing a bundle, counted in tensors.
    Export,
    /// Arranging weights for this CPU, counted in bytes.
    Pack,
    /// Denoising, counted in evaluations of one image.
    Sample,
    /// Solving accurate trajectories to tune on, counted likewise.
    Solve,
    /// Fitting to them, counted likewise.
    Fit,
    /// Refining a solver, counted in rounds.
    Refine,
    /// Reading pictures to train on, counted in files.
    Read,
    /// Training, counted in steps.
    Train,
}

/// Something that a caller may want to show.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A stage has moved on.
    Advanced {
        /// Which stage.
        stage: Stage,
        /// How much of it is done.
        done: u64,
        /// How much there is.
        total: u64,
    },
    /// The recent mean loss of a training run.
    Loss(f64),
    /// A sentence that the user should see.
    Note(&'a str),
}

/// A receiver of [`Event`]s. The default one ignores them.
#[derive(Clone)]
pub struct Progress {
    receiver: Arc<dyn Fn(Event) + Send + Sync>,
    spelling: Option<Spelling>,
    canceller: Canceller,
    /// That of the request which is being served.
    request_canceller: Option<Canceller>,
}

/// Stops work from any thread: one [`Request`](crate::Request), or all that reports to a [`Progress`]. That work
/// then fails with [`Interrupted`], and so does all later work under the same canceller. Clones act as one.
#[derive(Clone, Debug, Default)]
pub struct Canceller(Arc<AtomicBool>);

impl Canceller {
    /// Returns whether it had been called before.
    pub fn cancel(&self) -> bool {
        self.0.swap(true, Ordering::Relaxed)
    }

    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Progress {
    /// Passes each event to `receiver`.
    pub fn new(receiver: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { receiver: Arc::new(receiver), spelling: None, canceller: Canceller::default(), request_canceller: None }
    }

    /// Has notes write fields as `spelling` does.
    pub fn with_spelling(self, spelling: Spelling) -> Self {
        Self { spelling: Some(spelling), ..self }
    }

    /// What stops the work that reports here.
    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// Sends the receiver a sentence for the user.
    pub fn note(&self, note: impl Into<Message>) {
        let note = note.into();
        match self.spelling {
            Some(spelling) => (self.receiver)(Event::Note(&note.spelled(spelling))),
            None => (self.receiver)(Event::Note(&note)),
        }
    }

    /// The same receiver, for work that `request` can stop too. With `None` it outlasts any request.
    pub(crate) fn for_request(&self, request: Option<&Canceller>) -> Self {
        Self { request_canceller: request.cloned(), ..self.clone() }
    }

    /// Fails if the work is cancelled.
    pub(crate) fn check(&self) -> Result<()> {
        let is_cancelled = self.request_canceller.iter().chain([&self.canceller]).any(Canceller::is_cancelled);
        if is_cancelled { Err(Interrupted.into()) } else { Ok(()) }
    }

    pub(crate) fn advance(&self, stage: Stage, done: usize, total: usize) {
        (self.receiver)(Event::Advanced { stage, done: done as u64, total: total as u64 });
    }

    /// Advances, and fails if the work is cancelled.
    pub(crate) fn go_on(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
        self.advance(stage, done, total);
        self.check()
    }

    pub(crate) fn loss(&self, loss: f64) {
        (self.receiver)(Event::Loss(loss));
    }
}

impl Default for Progress {
    fn default() -> Self {
        Self::new(|_| ())
    }
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Progress")
    }
}
