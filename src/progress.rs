//! How the library tells its caller what it is doing. It prints nothing itself.

use std::sync::Arc;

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
    /// A sentence that the user should see.
    Note(&'a str),
}

/// A receiver of [`Event`]s. The default one ignores them.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(Event) + Send + Sync>);

impl Progress {
    /// Passes each event to `receiver`.
    pub fn new(receiver: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self(Arc::new(receiver))
    }

    pub(crate) fn advance(&self, stage: Stage, done: usize, total: usize) {
        self.0(Event::Advanced { stage, done: done as u64, total: total as u64 });
    }

    pub(crate) fn note(&self, text: &str) {
        self.0(Event::Note(text));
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
