//! Fits a solver, and keeps it if it wins on seeds that it has not seen.

use std::path::PathBuf;

use anyhow::Result;

use super::fit::Student;
use super::refine::{self, Refiner};
use super::teacher::{self, Teacher};
use super::{GROUP, MOST_STEPS, Metered, Subject, grain, search};
use crate::bundle::tables;
use crate::error::require;
use crate::sampler::{Choices, Executor, FittedSolver, Plan};
use crate::{Backend, NotFinite, Sampler, Spacing, Stage};

/// The stock samplers that win at some step count.
const RIVALS: [(Sampler, Spacing); 5] = [
    (Sampler::DpmMultistep2, Spacing::Trailing),
    (Sampler::Unipc, Spacing::Trailing),
    (Sampler::DpmMultistep3, Spacing::Karras),
    (Sampler::DpmMultistep3, Spacing::Logsnr),
    (Sampler::Ipndm, Spacing::Quadratic),
];
const MOST_TRAJECTORIES: usize = 4096;
/// Choosing times takes fewer trajectories than fitting weights does.
const SEARCH_TRAJECTORIES: usize = 64;

/// How much work to spend.
pub struct Effort<'a> {
    /// By default 64, and fewer for large images, which hold more to learn from.
    pub trajectories: Option<usize>,
    pub grids: usize,
    /// The timesteps to evaluate at. If there are none, they are searched for.
    pub times: &'a [f64],
    /// Steps of gradient descent after the regression.
    pub rounds: usize,
    /// Whether the solver in use takes the place of the regression.
    pub resumes: bool,
}

/// Mean PSNR against the accurate images of seeds that nothing was fitted on.
pub struct Outcome {
    pub seeds: usize,
    pub fitted_db: f64,
    /// The best other way to make as many evaluations.
    pub rival: String,
    pub rival_db: f64,
    /// Where the solver was stored, if it won.
    pub path: Option<PathBuf>,
}

pub fn fit_solver(subject: &mut Subject, steps: usize, effort: Effort) -> Result<Outcome> {
    if effort.rounds > 0 {
        subject.model.networks().check_weights()?;
    }
    let model = &*subject.model;
    let (shape @ [_, height, width], schedule, tables) =
        (model.sample_shape(), model.schedule().clone(), model.tables());
    let most = MOST_STEPS.min(schedule.len() / 2);
    require!(
        (1..=most).contains(&steps),
        "--steps is {steps}, but a solver can be fitted for 1 to {most}; with more, stock samplers are accurate"
    );
    let count = effort.trajectories.unwrap_or(((1 << 17) / (height * width)).clamp(GROUP, 4 * GROUP));
    require!(
        (4..=MOST_TRAJECTORIES).contains(&count),
        "--trajectories is {count}, but must be from 4 to {MOST_TRAJECTORIES}"
    );
    require!(effort.grids > 0, "--grids is 0, but must be at least 1");
    let times_fit = effort.times.len() == steps && effort.times.is_sorted_by(|a, b| a > b);
    require!(
        effort.times.is_empty() || times_fit,
        "--times must be {steps} falling timesteps, one for each of --steps"
    );
    require!(
        effort.rounds == 0 || model.device().backend == Backend::Cpu && subject.guidance.is_empty(),
        "--refine needs --backend cpu, and a model that takes no prompt"
    );
    let tape = (effort.rounds > 0).then(|| refine::tape(model)).transpose()?;
    tables.writable_folder()?;

    let name = tables::solver_name(steps, subject.cfg_scale);
    let mut rivals: Vec<(String, Plan)> = RIVALS
        .iter()
        .filter_map(|&(sampler, spacing)| {
            Some((
                format!("{sampler} ({spacing} spacing)"),
                Choices::stock(sampler, spacing, steps).plan(&schedule).ok()?.1,
            ))
        })
        .collect();
    let in_use = tables.find(&name, |solver: FittedSolver| Ok((solver.plan(&schedule, shape)?, solver)))?;
    require!(
        in_use.is_some() || !effort.resumes,
        "--resume has no solver for {steps} steps to go on from; leave it out"
    );
    rivals.extend(in_use.iter().map(|(plan, _)| ("the solver in use".into(), plan.clone())));

    // The first trajectories are held out, so that they stay the same at any effort.
    let held_out = if count >= 4 * GROUP { 2 * GROUP } else { GROUP };
    let (first, searched) = (2 * GROUP, count.min((count / 2).clamp(GROUP, SEARCH_TRAJECTORIES)));
    let teacher = Teacher::load(subject, first + count)?;
    let mut network =
        Metered::new(subject, Stage::Fit, steps * (usize::from(!times_fit) * effort.grids * searched + count))?;
    let student =
        |count: usize| Student::new(&teacher, first..first + count, shape, schedule.config().prediction_type, steps);
    let mut solver = match in_use.filter(|_| effort.resumes) {
        Some((_, solver)) => FittedSolver { calm: None, ..solver },
        None => {
            let grid = if effort.times.is_empty() {
                let mut scout = student(searched)?;
                search::best_grid(steps, teacher.end(), effort.grids, |grid| Ok(scout.fit(&mut network, grid)?.1))?
            } else {
                effort.times.iter().map(|&time| teacher.nearest(time)).collect()
            };
            require!(
                grid.is_sorted_by(|a, b| a < b),
                "--times are too close together; the trajectories have only {} times",
                teacher.end()
            );
            student(count)?.fit(&mut network, &grid)?.0
        }
    };
    drop(network);
    if let Some(tape) = tape {
        solver = Refiner::new(subject.model, tape, &teacher, solver)?.refine(
            subject.model,
            first..first + count,
            effort.rounds,
        )?;
    }

    let mut network = Metered::new(subject, Stage::Sample, steps * (searched + held_out * (rivals.len() + 1)))?;
    let (image_len, plan, seen) = (shape.iter().product(), solver.plan(&schedule, shape)?, first..first + searched);
    let mut executor = Executor::new(&plan, image_len, searched);
    let images = executor.run(&mut network, &mut teacher::generators(seen.clone()), |_| Ok(()))?;
    solver.calm = grain::fit(shape, images, seen.map(|trajectory| teacher.state(trajectory, teacher.end())));

    let mut score = |plan: &Plan| -> Result<f64> {
        let mut executor = Executor::new(plan, image_len, held_out);
        let images =
            executor.run(&mut network, &mut teacher::generators(0..held_out), |_| Ok(()))?.chunks_exact(image_len);
        Ok(images.enumerate().map(|(trajectory, image)| teacher.psnr(image, trajectory)).sum::<f64>() / held_out as f64)
    };
    let fitted_db = score(&solver.plan(&schedule, shape)?)?;
    // A stock sampler that blows up at so few steps has simply lost.
    let scored = rivals.into_iter().map(|(name, plan)| match score(&plan) {
        Err(error) if error.is::<NotFinite>() => Ok((name, f64::MIN)),
        result => result.map(|db| (name, db)),
    });
    let (rival, rival_db) =
        scored.collect::<Result<Vec<_>>>()?.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or_default();
    let path = (fitted_db > rival_db || effort.resumes && fitted_db == rival_db)
        .then(|| tables.store(&name, &solver))
        .transpose()?;
    Ok(Outcome { seeds: held_out, fitted_db, rival, rival_db, path })
}
