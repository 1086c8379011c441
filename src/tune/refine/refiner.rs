//! The loop of gradient descent on a solver.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::adam::Adam;
use super::preconditioner::Preconditioner;
use super::rebase::rebase;
use super::unrolled::{TIME_DELTA, UnrolledSolver};
use crate::backend::cpu::tape::{Tape, TapeOptions};
use crate::checkpoint::adapter::AdaptedTensors;
use crate::error::{Field, message};
use crate::pipeline::Session;
use crate::process::Schedule;
use crate::progress::{Progress, Stage};
use crate::sampler::FittedSolver;
use crate::tune::teacher::Teacher;

const BATCH_SIZE: usize = 8;
/// In bytes, for the tape's activations.
const MEMORY_BUDGET: usize = 200 << 20;
/// How far one round moves a state, as a share of its distance from the teacher's.
const WEIGHT_LEARNING_RATE: f64 = 0.2;
/// How far one round moves a time, as a share of the gap to the next.
const TIME_LEARNING_RATE: f64 = 0.02;
const WARM_UP_ROUNDS: f64 = 5.0;
/// The number of trajectories that the preconditioner is measured on.
const MEASURED_TRAJECTORIES: usize = 4 * BATCH_SIZE;

/// A model's denoiser, ready to be differentiated with respect to its inputs.
pub struct Refiner {
    tape: Tape,
    network_weights: AdaptedTensors,
    schedule: Schedule,
    progress: Progress,
}

impl Refiner {
    /// Fails if the network cannot be differentiated.
    pub fn new(session: &mut Session) -> Result<Self> {
        session.check_weights()?;
        let options = TapeOptions {
            is_trained: &|_| false,
            keeps_gradients: false,
            input_gradients: true,
            batch_size: BATCH_SIZE,
            memory_budget: MEMORY_BUDGET,
        };
        let denoiser = session.bundle().denoiser();
        Ok(Self {
            tape: Tape::new(denoiser, &session.denoiser_signature(None)?, session.device(), &options)?,
            network_weights: AdaptedTensors { base: denoiser.weights()?, changes: session.denoiser_changes() },
            schedule: session.model().schedule.clone(),
            progress: session.progress().clone(),
        })
    }

    /// Takes `rounds` steps of Adam, each on the next batch of these trajectories.
    pub fn refine(
        self,
        solver: FittedSolver,
        teacher: &Teacher,
        trajectories: Range<usize>,
        rounds: usize,
    ) -> Result<FittedSolver> {
        let Self { tape, network_weights, schedule, progress } = self;
        let gaps = time_gaps(&solver.times);
        // The finite difference looks beyond a time, and must stay within the schedule.
        let latest_time = (schedule.len() - 1) as f64 - TIME_DELTA;
        let mut unrolled = UnrolledSolver::new(solver, teacher, &schedule, tape, network_weights)?;
        let mut trajectories = trajectories.cycle();
        let measured: Vec<usize> = trajectories.clone().take(MEASURED_TRAJECTORIES).collect();
        let preconditioner = Preconditioner::measure(&mut unrolled, &measured)?;
        let mut time_optimiser = Adam::default();
        let mut weight_optimiser = Adam::default();

        for round in 0..rounds {
            let batch: Vec<usize> = trajectories.by_ref().take(BATCH_SIZE).collect();
            let gradient = unrolled.gradient(&batch)?;
            let coordinate_gradient = preconditioner.coordinate_gradient(&gradient.weights);
            ensure!(
                gradient.times.iter().chain(&coordinate_gradient).all(|value| value.is_finite()),
                message!("the gradient is NaN or infinite; try ", Field::Precision, " f32")
            );

            let factor = learning_rate_factor(round, rounds);
            let time_updates = time_optimiser.step(&gradient.times);
            for ((time, gap), update) in unrolled.solver.times.iter_mut().zip(&gaps).zip(time_updates) {
                *time = (*time - factor * TIME_LEARNING_RATE * gap * update).clamp(0.0, latest_time);
            }
            let weight_updates = weight_optimiser.step(&coordinate_gradient);
            preconditioner.descend(&mut unrolled.solver.weights, &weight_updates, factor * WEIGHT_LEARNING_RATE);
            progress.go_on(Stage::Refine, round + 1, rounds)?;
        }
        rebase(&mut unrolled.solver, &unrolled.clean_mixes, &schedule);
        Ok(unrolled.solver)
    }
}

/// The distance from each time to the next, and from the last to 0.
fn time_gaps(times: &[f64]) -> Vec<f64> {
    let next_times = times.iter().skip(1).chain([&0.0]);
    times.iter().zip(next_times).map(|(time, next)| time - next).collect()
}

/// A linear warm-up, times a linear decay to zero.
fn learning_rate_factor(round: usize, rounds: usize) -> f64 {
    let warm_up = ((round + 1) as f64 / WARM_UP_ROUNDS).min(1.0);
    let decay = 1.0 - round as f64 / rounds as f64;
    warm_up * decay
}
