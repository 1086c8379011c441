//! The stages of fitting a solver, from accurate trajectories to the stored table.

use std::ops::Range;

use anyhow::Result;

use super::guided_model::{GROUP_SIZE, GuidedModel};
use super::options::SolverOptions;
use super::refine::Refiner;
use super::scoring::{self, Rival, SolverScores};
use super::student::Student;
use super::teacher::{self, Teacher};
use super::{grain, search};
use crate::bundle::tables;
use crate::error::{Field, require};
use crate::progress::Stage;
use crate::sampler::{Denoiser, DetailFilter, Executor, FittedSolver, Plan};

/// The first trajectories are never fitted on, so that scores can be compared between runs of any size.
const RESERVED_TRAJECTORIES: usize = 2 * GROUP_SIZE;
const MOST_SEARCH_TRAJECTORIES: usize = 64;

/// Which of the teacher's trajectories serve which purpose.
struct Split {
    /// For the scores.
    held_out: Range<usize>,
    /// For the weights.
    training: Range<usize>,
    /// The start of `training`, for the times and the detail filter, which have few parameters.
    search: Range<usize>,
}

impl Split {
    fn new(training_count: usize) -> Self {
        let held_out_count = if training_count >= 4 * GROUP_SIZE { RESERVED_TRAJECTORIES } else { GROUP_SIZE };
        let search_count = (training_count / 2).clamp(GROUP_SIZE, MOST_SEARCH_TRAJECTORIES).min(training_count);
        let first = RESERVED_TRAJECTORIES;
        Self {
            held_out: 0..held_out_count,
            training: first..first + training_count,
            search: first..first + search_count,
        }
    }
}

/// A solver that is already stored, the user's own or a shipped one.
struct SolverInUse {
    solver: FittedSolver,
    plan: Plan,
}

/// Fits a solver, and stores it if it wins on seeds that it has not seen.
pub fn fit_and_store(model: &mut GuidedModel, options: &SolverOptions) -> Result<SolverScores> {
    let steps = options.steps;
    let shape = model.session.sample_shape();
    let tables = model.session.tables();
    let table_name = tables::solver_name(steps, model.cfg_scale);

    // Whatever can be refused is refused before the trajectories are solved, which may take hours.
    options.check(model)?;
    let refiner = (options.refine > 0).then(|| Refiner::new(model.session)).transpose()?;
    tables.writable_folder()?;
    let in_use = tables.find(&table_name, |solver: FittedSolver| {
        Ok(SolverInUse { plan: solver.plan(model.schedule(), shape)?, solver })
    })?;
    require!(
        in_use.is_some() || !options.resume,
        Field::Resume,
        " has no solver for {steps} steps to go on from; leave it out"
    );
    let rivals = scoring::rivals(model.schedule(), shape, steps, in_use.as_ref().map(|in_use| &in_use.plan));

    let split = Split::new(options.trajectory_count(shape));
    let teacher = Teacher::load(model, split.training.end)?;
    let mut solver = match in_use {
        Some(in_use) if options.resume => FittedSolver { detail_filter: None, ..in_use.solver },
        _ => fit_by_regression(model, &teacher, &split, options)?,
    };
    if let Some(refiner) = refiner {
        solver = refiner.refine(solver, &teacher, split.training.clone(), options.refine)?;
    }
    let mut scores = filter_and_score(model, &teacher, &split, &mut solver, &rivals)?;

    // A resumed solver that nothing has changed ties with itself, and is kept too.
    let is_tie = scores.fitted_db == scores.rival_db;
    if scores.fitted_db > scores.rival_db || (options.resume && is_tie) {
        scores.path = Some(tables.store(&table_name, &solver)?);
    }
    Ok(scores)
}

/// Chooses the times, and fits the weights for them.
fn fit_by_regression(
    model: &mut GuidedModel,
    teacher: &Teacher,
    split: &Split,
    options: &SolverOptions,
) -> Result<FittedSolver> {
    let steps = options.steps;
    let prediction = model.schedule().config().prediction_type;
    let is_searching = options.times.is_empty();
    let search_runs = if is_searching { options.grids * split.search.len() } else { 0 };
    let mut denoiser = model.denoiser(Stage::Fit, steps * (search_runs + split.training.len()))?;

    let grid = if is_searching {
        let mut student = Student::new(teacher, split.search.clone(), prediction, steps)?;
        search::best_grid(steps, teacher.end(), options.grids, |grid| Ok(student.fit(&mut denoiser, grid)?.mean_psnr))?
    } else {
        options.times.iter().map(|&time| teacher.nearest_position(time)).collect()
    };
    let time_count = teacher.end();
    require!(
        grid.is_sorted_by(|a, b| a < b),
        Field::Times,
        " are too close together; the trajectories have only {time_count} times"
    );
    let mut student = Student::new(teacher, split.training.clone(), prediction, steps)?;
    Ok(student.fit(&mut denoiser, &grid)?.solver)
}

/// Gives the solver its detail filter, and scores it beside its rivals. Both sample images, so they are one stage.
fn filter_and_score(
    model: &mut GuidedModel,
    teacher: &Teacher,
    split: &Split,
    solver: &mut FittedSolver,
    rivals: &[Rival],
) -> Result<SolverScores> {
    let schedule = model.schedule().clone();
    let runs = split.search.len() + split.held_out.len() * (rivals.len() + 1);
    let mut denoiser = model.denoiser(Stage::Sample, solver.times.len() * runs)?;

    let unfiltered = solver.plan(&schedule, teacher.shape())?;
    solver.detail_filter = fit_detail_filter(&mut denoiser, teacher, split.search.clone(), &unfiltered)?;
    let filtered = solver.plan(&schedule, teacher.shape())?;
    scoring::compare(&mut denoiser, teacher, split.held_out.clone(), &filtered, rivals)
}

fn fit_detail_filter(
    denoiser: &mut dyn Denoiser,
    teacher: &Teacher,
    trajectories: Range<usize>,
    plan: &Plan,
) -> Result<Option<DetailFilter>> {
    let mut executor = Executor::new(plan, None, teacher.image_len(), trajectories.len());
    let images = executor.run(denoiser, &mut teacher::generators(trajectories.clone()), |_| Ok(()))?;
    Ok(grain::fit(teacher.shape(), images, trajectories.map(|trajectory| teacher.image(trajectory))))
}
