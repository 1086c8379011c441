//! The samplers on data whose ideal denoiser is known in closed form.

use anyhow::Result;
use strum::{EnumMessage, VariantArray};

use super::analytic::Variance;
use super::config::SamplerConfig;
use super::denoiser::Denoiser;
use super::executor::{Executor, InitLatent};
use super::fitted::FittedSolver;
use super::gaussian::{DEVIATION, Gaussian, MEAN};
use super::method::prior_deviation;
use super::noise::Generator;
use super::plan::Plan;
use super::planner::Planned;
use super::sum::Term;
use super::table::Sampler;
use crate::process::{BetaSchedule, Blur, Prediction, Schedule, ScheduleConfig, Spacing, VarianceType, test_curves};

const START: [f32; 5] = [-2.0, -0.7, 0.1, 0.9, 1.8];
const SHAPE: [usize; 3] = [1, 1, START.len()];
/// The samplers that add noise whatever their settings, and so solve no ODE.
const ALWAYS_STOCHASTIC: [Sampler; 3] = [Sampler::Ddpm, Sampler::Lcm, Sampler::DpmMultistep2Sde];
/// The samplers that evaluate several times in a step, so that they repeat a level and may not make every count.
const RUNGE_KUTTA: [Sampler; 2] = [Sampler::DeisRhoRk, Sampler::Heun];

fn schedule(change: impl FnOnce(&mut ScheduleConfig)) -> Schedule {
    let mut config = ScheduleConfig { clip_sample: false, ..Default::default() };
    change(&mut config);
    Schedule::new(config).unwrap()
}

fn plan(schedule: &Schedule, config: SamplerConfig) -> Plan {
    config.plan(schedule, SHAPE, None).unwrap().plan
}

fn stock_plan(schedule: &Schedule, sampler: Sampler, spacing: Spacing, steps: usize) -> Result<Plan> {
    Ok(SamplerConfig::stock(sampler, spacing, steps).plan(schedule, SHAPE, None)?.plan)
}

/// One image of `len` values, from a seed's noise.
fn sample(plan: &Plan, denoiser: &mut dyn Denoiser, len: usize, seed: u64) -> Vec<f32> {
    Executor::new(plan, None, len, 1).run(denoiser, &mut [Generator::new(seed)], |_| Ok(())).unwrap().to_vec()
}

/// `START`, in units of the prior's deviation.
fn first_state(plan: &Plan) -> [f32; 5] {
    START.map(|value| value * prior_deviation(plan.levels()[0]) as f32)
}

/// Runs a plan's steps from `first_state` rather than from noise.
fn run(schedule: &Schedule, plan: &Plan, denoiser: &mut dyn Denoiser) -> Result<Vec<f32>> {
    let init_latent = InitLatent { mean: first_state(plan).into(), deviation: None, inpaint_mask: None };
    let states = [&[vec![Term::InitLatent.into()]], &plan.states()[1..]].concat();
    let plan = Plan::new(schedule, plan.levels().to_vec(), states, plan.kind().clone());
    let mut executor = Executor::new(&plan, Some(&init_latent), START.len(), 1);
    Ok(executor.run(denoiser, &mut [Generator::new(0)], |_| Ok(()))?.into())
}

fn solve(schedule: &Schedule, plan: &Plan) -> Vec<f32> {
    run(schedule, plan, &mut Gaussian(schedule)).unwrap()
}

/// The largest distance from the ODE's exact solution, with no noise added.
fn ode_error(schedule: &Schedule, sampler: Sampler, degree: Option<usize>, steps: usize) -> f64 {
    let eta = sampler.takes_eta().then_some(0.0);
    let plan = plan(schedule, SamplerConfig { degree, eta, ..SamplerConfig::stock(sampler, Spacing::Logsnr, steps) });
    let exact = first_state(&plan).map(|start| Gaussian(schedule).flow(start, schedule.top() as f64, 0.0));
    solve(schedule, &plan).into_iter().zip(exact).map(|(end, exact)| (f64::from(end) - exact).abs()).fold(0.0, f64::max)
}

fn are_close(first: &[f32], second: &[f32], tolerance: f32) -> bool {
    first.len() == second.len() && first.iter().zip(second).all(|(a, b)| (a - b).abs() < tolerance)
}

fn stock_samplers() -> impl Iterator<Item = Sampler> {
    Sampler::VARIANTS.iter().copied().filter(|sampler| sampler.method().is_some())
}

fn spacings(sampler: Sampler) -> impl Iterator<Item = Spacing> {
    Spacing::VARIANTS
        .iter()
        .copied()
        .filter(move |&spacing| spacing != Spacing::Distilled || sampler.is_for_distilled())
}

#[test]
fn each_solver_converges_at_its_order_on_every_curve() {
    // The sampler, its degree, the evaluations that are then doubled, and its order.
    let cases = [
        (Sampler::Sde, None, 200, 1.0),
        (Sampler::Euler, None, 60, 1.0),
        (Sampler::Ddim, None, 60, 1.0),
        (Sampler::Heun, None, 120, 2.0),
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
    for (curve, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for (sampler, degree, steps, order) in cases {
            let error = |steps| ode_error(&schedule, sampler, degree, steps);
            let measured = (error(steps) / error(2 * steps)).log2();
            assert!(measured > order - 0.3, "{curve}: {sampler} {degree:?} has order {measured:.2}, not {order}");
        }
    }
}

#[test]
fn every_ode_sampler_reaches_the_exact_solution_on_every_curve() {
    for (curve, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for sampler in stock_samplers().filter(|sampler| !ALWAYS_STOCHASTIC.contains(sampler)) {
            let error = ode_error(&schedule, sampler, None, 600);
            // Steps in time are the only ones that are not exact for a constant ε.
            let tolerance = if sampler == Sampler::Sde { 0.05 } else { 0.01 };
            assert!(error < tolerance, "{curve}: {sampler} is off by {error}");
        }
    }
}

#[test]
fn every_kind_of_prediction_gives_the_same_image() {
    for prediction in [Prediction::V, Prediction::Sample] {
        let pairs = test_curves::schedules(Prediction::Epsilon).into_iter().zip(test_curves::schedules(prediction));
        for ((curve, epsilon), (_, other)) in pairs {
            for sampler in stock_samplers() {
                let image = |schedule| solve(schedule, &stock_plan(schedule, sampler, Spacing::Quadratic, 12).unwrap());
                assert!(are_close(&image(&epsilon), &image(&other), 1e-3), "{curve}: {sampler}, {prediction}");
            }
        }
    }
}

fn assert_made_exactly_or_refused(schedule: &Schedule, sampler: Sampler, spacing: Spacing, steps: usize) {
    let case = format!("{sampler}, {spacing}, {steps}");
    let plan = match stock_plan(schedule, sampler, spacing, steps) {
        Ok(plan) => plan,
        Err(error) => {
            let nearest = error.to_string().rsplit(' ').next().unwrap().parse().expect(&case);
            let most = if spacing == Spacing::Distilled { 50 } else { 900 };
            assert!(RUNGE_KUTTA.contains(&sampler) || steps > most, "{case}: {error}");
            assert!(stock_plan(schedule, sampler, spacing, nearest).is_ok(), "{case}");
            return;
        }
    };
    let times: Vec<f32> = plan.levels().iter().map(|level| level.index as f32).collect();
    assert!(times.len() == steps && times.iter().all(|time| (0.0..=999.0).contains(time)), "{case}");
    assert!(times.is_sorted_by(|a, b| a > b || a == b && RUNGE_KUTTA.contains(&sampler)), "{case}");
    assert!(plan.states().iter().flat_map(|state| &state[0].0).all(|(_, weight)| weight.is_finite()), "{case}");
}

#[test]
fn every_count_is_made_exactly_or_refused_with_one_that_works() {
    let offset = schedule(|config| config.steps_offset = 1);
    let cosine = schedule(|config| config.beta_schedule = BetaSchedule::Cosine);
    for sampler in stock_samplers() {
        for spacing in spacings(sampler) {
            for steps in (1..=21).chain([64, 333, 999, 1000]) {
                assert_made_exactly_or_refused(&offset, sampler, spacing, steps);
                assert_made_exactly_or_refused(&cosine, sampler, spacing, steps);
            }
        }
    }
    assert!(stock_plan(&offset, Sampler::Ddim, Spacing::Leading, 1001).is_err());
}

#[test]
fn every_spacing_works_on_every_curve() {
    for (_, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for sampler in stock_samplers() {
            // The flow curve ends at α = 0, where no plan can start. `distilled` would start there.
            for spacing in spacings(sampler).filter(|&spacing| spacing != Spacing::Distilled) {
                assert_made_exactly_or_refused(&schedule, sampler, spacing, 12);
            }
        }
    }
}

#[test]
fn auto_is_the_stock_sampler_that_it_names_and_is_stable() {
    let schedule = schedule(|_| ());
    for steps in 1..40 {
        let auto = SamplerConfig { steps: Some(steps), ..Default::default() };
        let Planned { config, plan } = auto.plan(&schedule, SHAPE, None).unwrap();
        let named = stock_plan(&schedule, config.sampler, config.spacing.unwrap(), steps).unwrap();
        let image = solve(&schedule, &plan);
        assert_eq!(image, solve(&schedule, &named));
        assert!(image.iter().all(|x| x.abs() < 1.3), "{steps}: {image:?}");
    }
}

#[test]
fn a_cosine_schedule_starts_where_solvers_are_stable() {
    let schedule = schedule(|config| config.beta_schedule = BetaSchedule::Cosine);
    for spacing in spacings(Sampler::DpmSolver2) {
        let plan = stock_plan(&schedule, Sampler::DpmSolver2, spacing, 30).unwrap();
        assert!(plan.levels()[0].lambda() >= -5.1, "{spacing}");
        assert!(solve(&schedule, &plan).iter().all(|x| x.abs() < 2.0), "{spacing}");
    }
}

#[test]
fn the_last_evaluation_changes_the_image() {
    struct WrongAtLast<'a> {
        ideal: Gaussian<'a>,
        evaluations_left: usize,
    }
    impl Denoiser for WrongAtLast<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            self.ideal.predict(samples, timestep, predictions)?;
            self.evaluations_left -= 1;
            if self.evaluations_left == 0 {
                predictions[0] += 1.0;
            }
            Ok(())
        }
    }
    let schedule = schedule(|_| ());
    for sampler in stock_samplers() {
        for spacing in spacings(sampler) {
            let plan = stock_plan(&schedule, sampler, spacing, 6).unwrap();
            let mut wrong = WrongAtLast { ideal: Gaussian(&schedule), evaluations_left: 6 };
            let changed = run(&schedule, &plan, &mut wrong).unwrap()[0];
            assert!((changed - solve(&schedule, &plan)[0]).abs() > 1e-3, "{sampler}, {spacing}");
        }
    }
}

fn assert_gives_the_data(schedule: &Schedule, config: SamplerConfig, curve: &str) {
    let samples = sample(&plan(schedule, config), &mut Gaussian(schedule), 8192, 1);
    let samples = ndarray::aview1(&samples).mapv(f64::from);
    let mean = samples.mean().unwrap();
    let deviation = samples.std(0.0);
    assert!((mean - MEAN).abs() < 0.015, "{curve}: {config:?} has mean {mean}");
    assert!((deviation / DEVIATION - 1.0).abs() < 0.035, "{curve}: {config:?} has deviation {deviation}");
}

#[test]
fn stochastic_samplers_give_the_data_s_mean_and_deviation_on_every_curve() {
    let cases = [
        (Sampler::Ddpm, None),
        (Sampler::Ddim, Some(0.6)),
        (Sampler::EulerA, Some(0.7)),
        (Sampler::DpmMultistep2Sde, None),
        (Sampler::Sde, Some(0.5)),
        (Sampler::Sde, Some(1.5)),
    ];
    for (curve, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for (sampler, eta) in cases {
            let config = SamplerConfig { eta, ..SamplerConfig::stock(sampler, Spacing::Quadratic, 400) };
            assert_gives_the_data(&schedule, config, curve);
        }
    }
}

/// On data that is one point, a first-order step is exact. Each state must then be α times that point plus noise of
/// deviation σ, which holds only if the start and the fresh noise have the right scale.
#[test]
fn added_noise_restores_each_level_s_sigma_on_every_curve() {
    struct Point<'a>(&'a Schedule);
    impl Denoiser for Point<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            let sigma = self.0.at(timestep.into()).sigma as f32;
            predictions.iter_mut().zip(samples).for_each(|(noise, x)| *noise = x / sigma);
            let deviation = ndarray::aview1(predictions).std(0.0);
            anyhow::ensure!((deviation - 1.0).abs() < 0.02, "the noise has deviation {deviation} at {timestep}");
            Ok(())
        }
    }
    let cases = [
        (Sampler::Ddpm, None),
        (Sampler::Ddim, Some(0.5)),
        (Sampler::EulerA, None),
        (Sampler::DpmMultistep2Sde, None),
        (Sampler::Lcm, None),
        (Sampler::Tcd, Some(0.3)),
    ];
    for (curve, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for (sampler, eta) in cases {
            let plan = plan(&schedule, SamplerConfig { eta, ..SamplerConfig::stock(sampler, Spacing::Trailing, 6) });
            let mut executor = Executor::new(&plan, None, 1 << 15, 1);
            let result = executor.run(&mut Point(&schedule), &mut [Generator::new(4)], |_| Ok(()));
            result.unwrap_or_else(|error| panic!("{curve}: {sampler}: {error}"));
        }
    }
}

#[test]
fn the_larger_variance_of_ddpm_gives_the_data_too() {
    let config = ScheduleConfig { variance_type: VarianceType::FixedLarge, clip_sample: false, ..Default::default() };
    for (curve, schedule) in test_curves::schedules_with(config) {
        assert_gives_the_data(&schedule, SamplerConfig::stock(Sampler::Ddpm, Spacing::Quadratic, 400), curve);
    }
}

#[test]
fn analytic_variance_keeps_the_exact_marginals_in_a_few_steps() {
    struct Observed<'a> {
        ideal: Gaussian<'a>,
        input_deviations: Vec<f64>,
        last_timestep: f32,
    }
    impl Denoiser for Observed<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            self.input_deviations.push(ndarray::aview1(samples).mapv(f64::from).std(0.0));
            self.last_timestep = timestep;
            self.ideal.predict(samples, timestep, predictions)
        }

        fn clean_variances(&mut self, variances: &mut [f32]) -> Result<()> {
            variances.fill(self.ideal.clean_variance(self.last_timestep.into()) as f32);
            Ok(())
        }
    }
    for (curve, schedule) in test_curves::schedules(Prediction::Epsilon) {
        for (sampler, eta) in [(Sampler::Ddpm, None), (Sampler::Ddim, None), (Sampler::Ddim, Some(0.5))] {
            let stock = SamplerConfig::stock(sampler, Spacing::Quadratic, 6);
            let plan = plan(&schedule, SamplerConfig { eta, variance: Some(Variance::Analytic), ..stock });
            let mut observed =
                Observed { ideal: Gaussian(&schedule), input_deviations: Vec::new(), last_timestep: 0.0 };
            sample(&plan, &mut observed, 1 << 16, 2);
            // The noise before the last evaluation is capped.
            for (level, deviation) in plan.levels().iter().zip(&observed.input_deviations).take(5) {
                let expected = Gaussian(&schedule).noisy_deviation(level.index);
                assert!((deviation / expected - 1.0).abs() < 0.01, "{curve}: {sampler} at {level:?}");
            }
        }
    }
}

#[test]
fn a_start_from_an_image_follows_the_flow_from_there_and_keeps_masked_pixels() {
    let schedule = schedule(|_| ());
    let mut noise = [0.0; START.len()];
    Generator::new(0).fill(&mut noise);
    let inpaint_mask = Some(vec![true, false, true, true, false]);
    let init_latent = InitLatent { mean: START.into(), deviation: None, inpaint_mask };
    for sampler in stock_samplers() {
        let config = SamplerConfig { strength: Some(0.3), ..SamplerConfig::stock(sampler, Spacing::Quadratic, 90) };
        let plan = plan(&schedule, config);
        let first = plan.levels()[0];
        let mut executor = Executor::new(&plan, Some(&init_latent), START.len(), 1);
        let image = executor.run(&mut Gaussian(&schedule), &mut [Generator::new(0)], |_| Ok(())).unwrap();
        assert!(first.index == 299.0 && [image[1], image[4]] == [START[1], START[4]], "{sampler}");
        if ALWAYS_STOCHASTIC.contains(&sampler) || [Sampler::Sde, Sampler::EulerA].contains(&sampler) {
            continue;
        }
        for pixel in [0, 2, 3] {
            let start = first.alpha as f32 * START[pixel] + first.sigma as f32 * noise[pixel];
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
    let schedule = schedule(|config| config.clip_sample = true);
    let plan = stock_plan(&schedule, Sampler::Ddim, Spacing::Trailing, 4).unwrap();
    let error = run(&schedule, &plan, &mut FailsLate).unwrap_err();
    assert!(error.to_string().contains("NaN at step 3 of 4"), "{error}");
}

#[test]
fn a_sampler_has_a_description_and_is_stored_by_its_name() {
    for &sampler in Sampler::VARIANTS {
        assert!(sampler.get_documentation().is_some_and(|text| text.ends_with('.')), "{sampler}");
        assert_eq!(serde_json::to_value(sampler).unwrap(), sampler.to_string());
    }
}

#[test]
fn a_misplaced_option_is_refused_with_the_samplers_that_take_it() {
    let config = SamplerConfig { sampler: Sampler::Unipc, degree: Some(1), ..Default::default() };
    let error = config.check().unwrap_err();
    assert_eq!(error.to_string(), "`degree` applies to `sampler` deis, deis-rho-ab and ipndm, not unipc");
}

#[test]
fn a_fitted_solver_keeps_its_stored_form_and_adds_its_own_mean() {
    let stored = serde_json::json!({
        "times": [500.0],
        "bands": { "components": [[1.0]], "edges": [0.5] },
        "mean": [[3.0], []],
        "weights": [[[1.0, 0.0], [1.0, 0.0]], [[0.0, 1.0, 0.0], [0.0, 1.0, 0.0]]],
        "calm": { "threshold": 0.5, "strength": 0.25 },
    });
    let solver: FittedSolver = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(&solver).unwrap(), stored);
    let schedule = schedule(|_| ());
    let image = sample(&solver.plan(&schedule, [1, 2, 2]).unwrap(), &mut Gaussian(&schedule), 4, 0);
    assert!(are_close(&image, &[1.5; 4], 1e-5), "{image:?}");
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
            assert!(are_close(&actual, &expected, 2e-6), "seed {seed}: {actual:?}");
        }
    }
}

#[test]
fn blurring_with_no_blur_is_ddpm_on_the_same_schedule() {
    let schedule = schedule(|config| config.blur = Some(0.0));
    let config = SamplerConfig::stock(Sampler::Ddpm, Spacing::Linspace, 25);
    let image = |planned: Result<Planned>| sample(&planned.unwrap().plan, &mut Gaussian(&schedule), 96, 3);
    let plain = image(config.plan_stock(&schedule, None));
    let blurred = image(config.plan(&schedule, [2, 6, 8], None));
    assert!(are_close(&plain, &blurred, 1e-4), "{plain:?} {blurred:?}");
}

#[test]
fn blurring_gives_each_frequency_of_gaussian_data_its_variance() {
    /// The ideal denoiser of white noise with a deviation of `DEVIATION`.
    struct White<'a> {
        schedule: &'a Schedule,
        blur: Blur,
    }
    impl Denoiser for White<'_> {
        fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
            let level = self.schedule.at(timestep.into());
            predictions.copy_from_slice(samples);
            for image in predictions.as_chunks_mut::<16>().0.iter_mut() {
                self.blur.basis.analyse(image);
                for (value, damping) in image.iter_mut().zip(self.blur.damping(level.index)) {
                    *value *=
                        (level.sigma / ((level.alpha * damping * DEVIATION).powi(2) + level.sigma.powi(2))) as f32;
                }
                self.blur.basis.synthesise(image);
            }
            Ok(())
        }
    }
    let schedule = schedule(|config| config.blur = Some(3.0));
    let mut white = White { schedule: &schedule, blur: Blur::new(&schedule, [1, 4, 4]).unwrap() };
    let config = SamplerConfig { steps: Some(300), ..Default::default() };
    let plan = config.plan(&schedule, [1, 4, 4], None).unwrap().plan;
    let mut generators: Vec<_> = (0..400).map(Generator::new).collect();
    let mut images = Executor::new(&plan, None, 16, 400).run(&mut white, &mut generators, |_| Ok(())).unwrap().to_vec();
    images.as_chunks_mut::<16>().0.iter_mut().for_each(|image| white.blur.basis.analyse(image));
    let deviations = ndarray::Array2::from_shape_vec((400, 16), images).unwrap().std_axis(ndarray::Axis(0), 0.0);
    assert!(deviations.iter().all(|&deviation| (f64::from(deviation) / DEVIATION - 1.0).abs() < 0.13), "{deviations}");
}
