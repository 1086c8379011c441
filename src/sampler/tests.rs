//! The samplers on data whose ideal denoiser is known in closed form.

use anyhow::Result;
use strum::VariantArray;

use super::gaussian::{DEVIATION, Gaussian, MEAN};
use super::plan::Term;
use super::*;
use crate::process::{BetaSchedule, Blur, Prediction, Schedule, ScheduleConfig, Spacing};

const START: [f32; 5] = [-2.0, -0.7, 0.1, 0.9, 1.8];

fn schedule(change: impl FnOnce(&mut ScheduleConfig)) -> Schedule {
    let mut config = ScheduleConfig { clip_sample: false, ..Default::default() };
    change(&mut config);
    Schedule::new(config).unwrap()
}

fn plan(schedule: &Schedule, sampler: Sampler, spacing: Spacing, steps: usize) -> Result<Plan> {
    Ok(Choices::stock(sampler, spacing, steps).plan(schedule)?.1)
}

/// Runs a plan from `START`.
fn run(plan: &Plan, denoiser: &mut dyn Denoiser) -> Result<Vec<f32>> {
    let mut plan = Plan { given: START.into(), ..plan.clone() };
    plan.states[0] = vec![Term::Given.into()];
    Ok(Executor::new(&plan, START.len(), 1).run(denoiser, &mut [Generator::new(0)], |_| Ok(()))?.into())
}

fn solve(schedule: &Schedule, plan: &Plan) -> Vec<f32> {
    run(plan, &mut Gaussian(schedule)).unwrap()
}

fn stock_samplers() -> impl Iterator<Item = Sampler> {
    Sampler::VARIANTS.iter().copied().filter(|sampler| ![Sampler::Auto, Sampler::Fitted].contains(sampler))
}

fn spacings(sampler: Sampler) -> impl Iterator<Item = Spacing> {
    Spacing::VARIANTS
        .iter()
        .copied()
        .filter(move |&spacing| spacing != Spacing::Distilled || sampler.is_for_distilled())
}

#[test]
fn each_solver_converges_at_its_order() {
    let schedule = schedule(|_| ());
    // The sampler, its degree, the evaluations that are then doubled, and its order.
    let cases = [
        (Sampler::Sde, None, 200, 1.0),
        (Sampler::Euler, None, 60, 1.0),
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
            let eta = (sampler == Sampler::Sde).then_some(0.0);
            let plan =
                Choices { degree, eta, ..Choices::stock(sampler, Spacing::Logsnr, steps) }.plan(&schedule).unwrap().1;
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
        for spacing in spacings(sampler) {
            for steps in (1..=21).chain([64, 333, 999, 1000]) {
                let case = format!("{sampler}, {spacing}, {steps}");
                let plan = match plan(schedule, sampler, spacing, steps) {
                    Ok(plan) => plan,
                    Err(error) => {
                        let nearest = error.to_string().rsplit(' ').next().unwrap().parse().expect(&case);
                        let most = if spacing == Spacing::Distilled { 50 } else { 900 };
                        assert!(sampler == Sampler::DeisRhoRk || steps > most, "{case}: {error}");
                        assert!(plan(schedule, sampler, spacing, nearest).is_ok(), "{case}");
                        continue;
                    }
                };
                let times: Vec<f32> = plan.levels.iter().map(|level| level.index as f32).collect();
                assert!(times.len() == steps && times.iter().all(|time| (0.0..=999.0).contains(time)), "{case}");
                assert!(times.is_sorted_by(|a, b| a > b || a == b && sampler == Sampler::DeisRhoRk), "{case}");
                assert!(
                    plan.states.iter().flat_map(|state| &state[0].0).all(|(_, weight)| weight.is_finite()),
                    "{case}"
                );
            }
        }
    }
    assert!(plan(&schedules[0], Sampler::Ddim, Spacing::Leading, 1001).is_err());
}

#[test]
fn auto_is_the_stock_sampler_that_it_names_and_is_stable() {
    let schedule = schedule(|_| ());
    for steps in 1..40 {
        let (made, auto) = Choices { steps: Some(steps), ..Default::default() }.plan(&schedule).unwrap();
        let image = solve(&schedule, &auto);
        assert_eq!(image, solve(&schedule, &plan(&schedule, made.sampler, made.spacing.unwrap(), steps).unwrap()));
        assert!(image.iter().all(|x| x.abs() < 1.3), "{steps}: {image:?}");
    }
}

#[test]
fn a_cosine_schedule_starts_where_solvers_are_stable() {
    let schedule = schedule(|config| config.beta_schedule = BetaSchedule::Cosine);
    for spacing in spacings(Sampler::DpmSolver2) {
        let plan = plan(&schedule, Sampler::DpmSolver2, spacing, 30).unwrap();
        assert!(plan.levels[0].lambda() >= -5.1 && solve(&schedule, &plan).iter().all(|x| x.abs() < 2.0), "{spacing}");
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
        for spacing in spacings(sampler) {
            let plan = plan(&schedule, sampler, spacing, 6).unwrap();
            let changed = run(&plan, &mut WrongAtLast(Gaussian(&schedule), 6)).unwrap()[0];
            assert!((changed - solve(&schedule, &plan)[0]).abs() > 1e-3, "{sampler}, {spacing}");
        }
    }
}

#[test]
fn stochastic_samplers_give_the_data_s_mean_and_deviation() {
    const LEN: usize = 8192;
    let schedule = schedule(|_| ());
    for (sampler, eta) in [
        (Sampler::Ddpm, None),
        (Sampler::Ddim, Some(0.6)),
        (Sampler::EulerA, Some(0.7)),
        (Sampler::Sde, Some(0.5)),
        (Sampler::Sde, Some(1.5)),
    ] {
        let plan = Choices { eta, ..Choices::stock(sampler, Spacing::Quadratic, 400) }.plan(&schedule).unwrap().1;
        let mut executor = Executor::new(&plan, LEN, 1);
        let samples =
            ndarray::aview1(executor.run(&mut Gaussian(&schedule), &mut [Generator::new(1)], |_| Ok(())).unwrap())
                .mapv(f64::from);
        assert!((samples.mean().unwrap() - MEAN).abs() < 0.015, "{sampler}: mean {}", samples.mean().unwrap());
        assert!((samples.std(0.0) / DEVIATION - 1.0).abs() < 0.035, "{sampler}: deviation {}", samples.std(0.0));
    }
}

#[test]
fn analytic_variance_keeps_the_exact_marginals_in_a_few_steps() {
    /// Notes the deviation of each input.
    struct Observed<'a>(Gaussian<'a>, Vec<f64>, f32);
    impl Denoiser for Observed<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            self.1.push(ndarray::aview1(samples).mapv(f64::from).std(0.0));
            self.2 = timestep;
            self.0.predict(samples, timestep, predictions)
        }

        fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
            variances.fill(self.0.clean_variance(self.2.into()) as f32);
            Ok(())
        }
    }
    let schedule = schedule(|config| config.clip_sample_range = 100.0);
    for (sampler, eta) in [(Sampler::Ddpm, None), (Sampler::Ddim, None), (Sampler::Ddim, Some(0.5))] {
        let choices =
            Choices { eta, variance: Some(Variance::Analytic), ..Choices::stock(sampler, Spacing::Quadratic, 6) };
        let plan = choices.plan(&schedule).unwrap().1;
        let mut observed = Observed(Gaussian(&schedule), Vec::new(), 0.0);
        Executor::new(&plan, 1 << 16, 1).run(&mut observed, &mut [Generator::new(2)], |_| Ok(())).unwrap();
        // The noise before the last evaluation is capped.
        for (level, deviation) in plan.levels.iter().zip(&observed.1).take(5) {
            assert!(
                (deviation / Gaussian(&schedule).marginal(level.index).1 - 1.0).abs() < 0.01,
                "{sampler} at {level:?}"
            );
        }
    }
}

#[test]
fn a_start_from_an_image_follows_the_flow_from_there_and_keeps_masked_pixels() {
    let schedule = schedule(|_| ());
    let mut noise = [0.0; START.len()];
    Generator::new(0).fill(&mut noise);
    for sampler in stock_samplers() {
        let choices = Choices { strength: Some(0.3), ..Choices::stock(sampler, Spacing::Quadratic, 90) };
        let plan = Plan { given: START.into(), kept: vec![1, 4], ..choices.plan(&schedule).unwrap().1 };
        let mut executor = Executor::new(&plan, START.len(), 1);
        let image = executor.run(&mut Gaussian(&schedule), &mut [Generator::new(0)], |_| Ok(())).unwrap();
        assert!(plan.levels[0].index == 299.0 && [image[1], image[4]] == [START[1], START[4]], "{sampler}");
        for pixel in [0, 2, 3]
            .into_iter()
            .filter(|_| ![Sampler::Ddpm, Sampler::Sde, Sampler::EulerA, Sampler::Lcm].contains(&sampler))
        {
            let start = plan.levels[0].alpha as f32 * START[pixel] + plan.levels[0].sigma as f32 * noise[pixel];
            assert!((f64::from(image[pixel]) - Gaussian(&schedule).flow(start, 299.0, 0.0)).abs() < 0.02, "{sampler}");
        }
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
    let error = run(&plan, &mut FailsLate).unwrap_err();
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

#[test]
fn blurring_with_no_blur_is_ddpm_on_the_same_schedule() {
    let (schedule, shape) = (schedule(|config| config.blur = Some(0.0)), [2, 6, 8]);
    let choices = Choices::stock(Sampler::Ddpm, Spacing::Linspace, 25);
    let plans = [choices.plan(&schedule), choices.plan_blurring(&schedule, Blur::new(&schedule, shape).unwrap())];
    let [plain, blurred] = plans.map(|planned| {
        let plan = planned.unwrap().1;
        Executor::new(&plan, 96, 1)
            .run(&mut Gaussian(&schedule), &mut [Generator::new(3)], |_| Ok(()))
            .unwrap()
            .to_vec()
    });
    assert!(plain.iter().zip(&blurred).all(|(a, b)| (a - b).abs() < 1e-4), "{plain:?} {blurred:?}");
}

#[test]
fn blurring_gives_each_frequency_of_gaussian_data_its_variance() {
    /// The ideal denoiser of white noise with a deviation of `DEVIATION`.
    struct White<'a>(&'a Schedule, Blur);
    impl Denoiser for White<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            let level = self.0.at(timestep.into());
            predictions.copy_from_slice(samples);
            for image in predictions.chunks_exact_mut(16) {
                self.1.basis.analyse(image);
                for (value, damping) in image.iter_mut().zip(self.1.damping(level.index)) {
                    *value *=
                        (level.sigma / ((level.alpha * damping * DEVIATION).powi(2) + level.sigma.powi(2))) as f32;
                }
                self.1.basis.synthesise(image);
            }
            Ok(())
        }
    }
    let schedule = schedule(|config| config.blur = Some(3.0));
    let mut white = White(&schedule, Blur::new(&schedule, [1, 4, 4]).unwrap());
    let plan = Choices { steps: Some(300), ..Default::default() }.plan_blurring(&schedule, white.1.clone()).unwrap().1;
    let mut generators: Vec<_> = (0..400).map(Generator::new).collect();
    let mut images = Executor::new(&plan, 16, 400).run(&mut white, &mut generators, |_| Ok(())).unwrap().to_vec();
    images.chunks_exact_mut(16).for_each(|image| white.1.basis.analyse(image));
    let deviations = ndarray::Array2::from_shape_vec((400, 16), images).unwrap().std_axis(ndarray::Axis(0), 0.0);
    assert!(deviations.iter().all(|&deviation| (f64::from(deviation) / DEVIATION - 1.0).abs() < 0.13), "{deviations}");
}
