//! What a caller may choose in fitting a solver, and the checks on it.

use anyhow::Result;

use super::guided_model::{GROUP_SIZE, GuidedModel};
use crate::backend::Backend;
use crate::bundle::tables::MOST_FITTED_STEPS;
use crate::error::{Field, require};

const FEWEST_TRAJECTORIES: usize = 4;
const MOST_TRAJECTORIES: usize = 4096;
/// By default, the trajectories' images have about this many pixels in all.
const DEFAULT_TOTAL_PIXELS: usize = 1 << 17;

/// Which solver to fit, and how much work to spend on it.
#[derive(Clone, Debug, PartialEq)]
pub struct SolverOptions {
    /// The number of evaluations that the solver makes, from 1 to 32.
    pub steps: usize,
    /// The number of accurate trajectories to fit to. By default it is 64, and fewer for large images, each of which
    /// holds more to learn from.
    pub trajectories: Option<usize>,
    /// The most choices of times that the search tries. There is no search with `times` or `resume`.
    pub grids: usize,
    /// The timesteps to evaluate near, one for each step and noisiest first. If there are none, they are searched for.
    pub times: Vec<f64>,
    /// The steps of gradient descent through the network that follow the regression. They need the CPU back end, and
    /// a model that takes no prompt.
    pub refine: usize,
    /// Whether to go on from the solver in use, in place of fitting a new one by regression.
    pub resume: bool,
}

impl SolverOptions {
    /// A search over 12 choices of times for a solver of `steps` evaluations, without refinement.
    pub fn new(steps: usize) -> Self {
        Self { steps, trajectories: None, grids: 12, times: Vec::new(), refine: 0, resume: false }
    }

    pub(super) fn trajectory_count(&self, [_, height, width]: [usize; 3]) -> usize {
        self.trajectories.unwrap_or((DEFAULT_TOTAL_PIXELS / (height * width)).clamp(GROUP_SIZE, 4 * GROUP_SIZE))
    }

    /// Refuses what is out of range, contradicts another option, or does not suit the model.
    pub(super) fn check(&self, model: &GuidedModel) -> Result<()> {
        let steps = self.steps;
        let most_steps = MOST_FITTED_STEPS.min(model.schedule().len() / 2);
        require!(
            (1..=most_steps).contains(&steps),
            Field::Steps,
            " is {steps}, but a solver can be fitted for 1 to {most_steps}; with more, stock samplers are accurate"
        );
        let count = self.trajectory_count(model.session.sample_shape());
        require!(
            (FEWEST_TRAJECTORIES..=MOST_TRAJECTORIES).contains(&count),
            Field::Trajectories,
            " is {count}, but must be from {FEWEST_TRAJECTORIES} to {MOST_TRAJECTORIES}"
        );
        require!(self.grids > 0, Field::Grids, " is 0, but must be at least 1");
        require!(
            !self.resume || self.times.is_empty(),
            Field::Resume,
            " keeps the times of the solver in use, so it cannot be given with ",
            Field::Times
        );
        require!(
            self.times.is_empty() || (self.times.len() == steps && self.times.is_sorted_by(|a, b| a > b)),
            Field::Times,
            " must be {steps} falling timesteps, one for each of ",
            Field::Steps
        );
        let can_refine = model.session.device().backend == Backend::Cpu && !model.takes_prompt();
        require!(
            self.refine == 0 || can_refine,
            Field::Refine,
            " needs ",
            Field::Backend,
            " cpu, and a model that takes no prompt"
        );
        Ok(())
    }
}
