//! The samplers on data whose ideal denoiser is known in closed form.

use anyhow::Result;
use clap::ValueEnum;

use super::plan::Plan;
use super::*;
use crate::process::{BetaSchedule, Prediction, Schedule, ScheduleConfig, Spacing};

const MEAN: f64 = 0.3;
const DEVIATION: f64 = 0.4;
const START: [f32; 5] = [-2.0, -0.7, 0.1, 0.9, 1.8];

/// The ideal denoiser when every element is drawn from one Gaussian.
struct Gaussian<'a>(&'a Schedule);

impl Gaussian<'_> {
    /// The mean and the deviation of the noisy data.
    fn marginal(&self, index: f64) -> (f64, f64) {
        let level = self.0.at(index);
        (level.alpha * MEAN, (level.alpha * DEVIATION).hypot(level.sigma))
    }

    /// The flow keeps each element's distance from the mean, in deviations.
    fn flow(&self, x: f32, from: f64, to: f64) -> f64 {
        let ((start_mean, start_deviation), (mean, deviation)) = (self.marginal(from), self.marginal(to));
        mean + deviation * (f64::from(x) - start_mean) / start_deviation
    }
}

impl Denoiser for Gaussian<'_> {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        let (level, (mean, deviation)) = (self.0.at(timestep.into()), self.marginal(timestep.into()));
        for (prediction, &x) in predictions.iter_mut().zip(samples) {
            let noise = level.sigma * (f64::from(x) - mean) / deviation.powi(2);
            let clean = (f64::from(x) - level.sigma * noise) / level.alpha;
            *prediction = match self.0.config().prediction_type {
                Prediction::Epsilon => noise,
                Prediction::V => level.alpha * noise - level.sigma * clean,
                Prediction::Sample => clean,
            } as f32;
        }
        Ok(())
    }
}

fn schedule(change: impl FnOnce(&mut ScheduleConfig)) -> Schedule {
    let mut config = ScheduleConfig { clip_sample: false, ..Default::default() };
    change(&mut config);
    Schedule::new(config).unwrap()
}

fn plan(schedule: &Schedule, sampler: Sampler, spacing: Spacing, steps: usize) -> Result<Plan> {
    Method::new(sampler, steps, Some(spacing), None, None)?.plan(schedule)
}

fn solve(schedule: &Schedule, plan: &Plan) -> Vec<f32> {
    Executor::new(plan, START.len(), 1).run_from(&START, &mut Gaussian(schedule)).unwrap().into()
}

fn stock_samplers() -> impl Iterator<Item = Sampler> {
    Sampler::value_variants()
        .iter()
        .copied()
        .filter(|&sampler| Method::new(sampler, 6, None, None, None).is_ok_and(|method| method.sampler == sampler))
}

#[test]
fn each_solver_converges_at_its_order() {
    let schedule = schedule(|_| ());
    // The sampler, its degree, the evaluations that are then doubled, and its order.
    let cases = [
        (Sampler::Euler, None, 200, 1.0),
        (Sampler::Ddim, None, 60, 1.0),
        (Sampler::DpmSolver2, None, 60, 2.0),
        (Sampler::DpmSolver3, None, 30, 3.0),
        (Sampler::DpmMultistep2, None, 100, 2.0),
        (Sampler::Unipc, None, 40, 3.0),
        (Sampler::Deis, Some(0), 60, 1.0),
        (Sampler::Deis, Some(1), 60, 2.0),
        (Sampler::Deis, Some(2), 60, 3.0),
        (Sampler::Deis, Some(3), 60, 4.0),
        (Sampler::DeisRhoAb, Some(1), 100, 2.0),
        (Sampler::DeisRhoRk, None, 120, 3.0),
    ];
    for (sampler, degree, steps, order) in cases {
        let error = |steps| {
            let plan =
                Method::new(sampler, steps, Some(Spacing::Logsnr), None, degree).unwrap().plan(&schedule).unwrap();
            let errors = solve(&schedule, &plan)
                .into_iter()
                .zip(START)
                .map(|(end, start)| (f64::from(end) - Gaussian(&schedule).flow(start, 999.0, 0.0)).abs());
            errors.fold(0.0, f64::max)
        };
        let measured = (error(steps) / error(2 * steps)).log2();
        assert!(measured > order - 0.3, "{sampler} {degree:?} has order {measured:.2}, not {order}");
    }
}

#[test]
fn every_kind_of_prediction_gives_the_same_image() {
    for sampler in stock_samplers() {
        let [epsilon, others @ ..] = [Prediction::Epsilon, Prediction::V, Prediction::Sample].map(|prediction| {
            let schedule = schedule(|config| config.prediction_type = prediction);
            solve(&schedule, &plan(&schedule, sampler, Spacing::Quadratic, 12).unwrap())
        });
        assert!(
            others.iter().flat_map(|other| other.iter().zip(&epsilon)).all(|(a, b)| (a - b).abs() < 1e-3),
            "{sampler}"
        );
    }
}

#[test]
fn every_count_is_made_exactly_or_refused_with_one_that_works() {
    let schedules =
        [schedule(|config| config.steps_offset = 1), schedule(|config| config.beta_schedule = BetaSchedule::Cosine)];
    for (schedule, sampler) in
        schedules.iter().flat_map(|schedule| stock_samplers().map(move |sampler| (schedule, sampler)))
    {
        for &spacing in Spacing::value_variants() {
            for steps in (1..=21).chain([64, 333, 999, 1000]) {
                let case = format!("{sampler}, {spacing}, {steps}");
                let plan = match plan(schedule, sampler, spacing, steps) {
                    Ok(plan) => plan,
                    Err(error) => {
                        let nearest = error.to_string().rsplit(' ').next().unwrap().parse().expect(&case);
                        assert!(sampler == Sampler::DeisRhoRk || steps > 900, "{case}: {error}");
                        assert!(plan(schedule, sampler, spacing, nearest).is_ok(), "{case}");
                        continue;
                    }
                };
                let times: Vec<f32> = plan.steps.iter().map(|step| step.level.index as f32).collect();
                assert!(times.len() == steps && times.iter().all(|time| (0.0..=999.0).contains(time)), "{case}");
                assert!(times.is_sorted_by(|a, b| a > b || a == b && sampler == Sampler::DeisRhoRk), "{case}");
                assert!(
                    plan.steps.iter().flat_map(|step| &step.next.0).all(|(_, weight)| weight.is_finite()),
                    "{case}"
                );
            }
        }
    }
    assert!(plan(&schedules[0], Sampler::Ddim, Spacing::Leading, 1001).is_err());
}

#[test]
fn a_cosine_schedule_starts_where_solvers_are_stable() {
    let schedule = schedule(|config| config.beta_schedule = BetaSchedule::Cosine);
    for &spacing in Spacing::value_variants() {
        let plan = plan(&schedule, Sampler::DpmSolver2, spacing, 30).unwrap();
        assert!(
            plan.steps[0].level.lambda() >= -5.1 && solve(&schedule, &plan).iter().all(|x| x.abs() < 2.0),
            "{spacing}"
        );
    }
}

#[test]
fn the_last_evaluation_changes_the_image() {
    struct WrongAtLast<'a>(Gaussian<'a>, usize);
    impl Denoiser for WrongAtLast<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            self.0.predict(samples, timestep, predictions)?;
            self.1 -= 1;
            predictions[0] += if self.1 == 0 { 1.0 } else { 0.0 };
            Ok(())
        }
    }
    let schedule = schedule(|_| ());
    for sampler in stock_samplers() {
        for &spacing in Spacing::value_variants() {
            let plan = plan(&schedule, sampler, spacing, 6).unwrap();
            let changed = Executor::new(&plan, START.len(), 1)
                .run_from(&START, &mut WrongAtLast(Gaussian(&schedule), 6))
                .unwrap()[0];
            assert!((changed - solve(&schedule, &plan)[0]).abs() > 1e-3, "{sampler}, {spacing}");
        }
    }
}

#[test]
fn stochastic_samplers_give_the_data_s_mean_and_deviation() {
    const LEN: usize = 8192;
    let schedule = schedule(|_| ());
    for (sampler, eta) in
        [(Sampler::Ddpm, None), (Sampler::Ddim, Some(0.6)), (Sampler::Sde, Some(0.5)), (Sampler::Sde, Some(1.5))]
    {
        let plan = Method::new(sampler, 400, Some(Spacing::Quadratic), eta, None).unwrap().plan(&schedule).unwrap();
        let mut executor = Executor::new(&plan, LEN, 1);
        let samples =
            ndarray::aview1(executor.run(&mut Gaussian(&schedule), &mut [Generator::new(1)], |_| ()).unwrap())
                .mapv(f64::from);
        assert!((samples.mean().unwrap() - MEAN).abs() < 0.015, "{sampler}: mean {}", samples.mean().unwrap());
        assert!((samples.std(0.0) / DEVIATION - 1.0).abs() < 0.035, "{sampler}: deviation {}", samples.std(0.0));
    }
}

#[test]
fn a_nan_is_an_error_that_names_its_step() {
    struct FailsLate;
    impl Denoiser for FailsLate {
        fn predict(&mut self, _: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            predictions.fill(if timestep < 600.0 { f32::NAN } else { 0.0 });
            Ok(())
        }
    }
    let plan = plan(&schedule(|config| config.clip_sample = true), Sampler::Ddim, Spacing::Trailing, 4).unwrap();
    let error = Executor::new(&plan, START.len(), 1).run_from(&START, &mut FailsLate).unwrap_err();
    assert!(error.to_string().contains("NaN at step 3 of 4"), "{error}");
}

#[test]
fn noise_is_pytorch_s() {
    let cases: Vec<(u64, Vec<Vec<f32>>)> =
        serde_json::from_str(include_str!("../../tests/fixtures/torch_randn.json")).unwrap();
    for (seed, draws) in cases {
        let mut generator = Generator::new(seed);
        for expected in draws {
            let mut actual = vec![0.0; expected.len()];
            generator.fill(&mut actual);
            assert!(actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 2e-6), "seed {seed}: {actual:?}");
        }
    }
}
