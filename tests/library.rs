//! The library as a program that embeds it sees it.

use std::ops::ControlFlow;

use fewstep::{
    Adapter, Denoiser, DeviceOptions, Field, Interrupted, InvalidRequest, LoadOptions, Model, NotFinite, Progress,
    Request, Sampler,
};
use ndarray::{Array4, s};

fn load(options: LoadOptions) -> anyhow::Result<Model> {
    Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bundle-v1"), options)
}

fn generate(device: DeviceOptions, request: &Request) -> anyhow::Result<Array4<f32>> {
    load(LoadOptions { device, ..Default::default() })?.generate(request)
}

#[test]
fn an_image_of_a_batch_equals_its_seed_alone_at_any_thread_count() {
    let request =
        Request { count: 18, seed: 100, steps: Some(3), sampler: Sampler::Ddim, eta: Some(1.0), ..Default::default() };
    let on = |threads| DeviceOptions { threads: Some(threads), ..Default::default() };
    let batch = generate(on(2), &request).unwrap();
    for (number, threads) in [(0, 1), (5, 3), (17, 7)] {
        let alone = generate(on(threads), &Request { count: 1, seed: 100 + number as u64, ..request.clone() }).unwrap();
        assert_eq!(alone, batch.slice(s![number..=number, .., .., ..]));
    }
    assert_ne!(batch.slice(s![0, .., .., ..]), batch.slice(s![1, .., .., ..]));
}

#[test]
fn a_wrong_request_can_be_told_from_a_failure() {
    let refused = generate(DeviceOptions::default(), &Request { steps: Some(1001), ..Default::default() }).unwrap_err();
    assert!(refused.is::<InvalidRequest>());
    assert!(!Model::load("./absent", LoadOptions::default()).err().unwrap().is::<InvalidRequest>());
}

#[test]
fn threads_share_a_model_and_a_watcher_sees_each_step_and_can_cancel() {
    let model = load(LoadOptions::default()).unwrap();
    let request = Request { count: 2, steps: Some(3), sampler: Sampler::Ddim, ..Default::default() };
    let expected = model.generate(&request).unwrap();
    let mut seen = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert!(model.generate_watched(&request, |_| ControlFlow::Break(())).unwrap_err().is::<Interrupted>())
        });
        scope.spawn(|| assert_eq!(model.generate(&request).unwrap(), expected));
        let watcher = |preview| {
            seen.push(preview);
            ControlFlow::Continue(())
        };
        assert_eq!(model.generate_watched(&request, watcher).unwrap(), expected);
    });
    assert!(seen.iter().map(|preview| [preview.step, preview.image]).eq([
        [1, 0],
        [1, 1],
        [2, 0],
        [2, 1],
        [3, 0],
        [3, 1]
    ]));
    // DDIM's last step goes to the estimate.
    let last = model.decode(seen[5].estimate.view()).unwrap();
    assert!((last - expected.slice(s![1, .., .., ..])).iter().all(|difference| difference.abs() < 1e-4));
}

#[test]
fn a_canceller_stops_what_reports_to_its_progress() {
    let progress = Progress::default();
    let model = load(LoadOptions { progress: progress.clone(), ..Default::default() }).unwrap();
    progress.canceller().cancel();
    assert!(model.generate(&Request::default()).unwrap_err().is::<Interrupted>());
}

#[cfg(feature = "train")]
#[test]
fn a_canceller_stops_an_export_at_its_next_tensor() {
    let (sender, events) = std::sync::mpsc::channel();
    let progress = Progress::new(move |event| sender.send(format!("{event:?}")).unwrap());
    progress.canceller().cancel();
    let folder = tempfile::tempdir().unwrap();
    let mut training = fewstep::Training::new(folder.path(), folder.path().join("out"));
    training.from_scratch = Some("small".into());
    training.seed = 987_654;
    let error = fewstep::finetune("", LoadOptions { progress, ..Default::default() }, &training).unwrap_err();
    assert!(error.is::<Interrupted>() && events.try_iter().count() == 1);
}

#[test]
fn a_nan_is_not_saved_as_a_black_pixel() {
    let folder = tempfile::tempdir().unwrap();
    let error = fewstep::save_png(Array4::from_elem((1, 3, 2, 2), f32::NAN).view(), folder.path().join("a.png"));
    assert!(error.unwrap_err().is::<NotFinite>() && folder.path().read_dir().unwrap().next().is_none());
}

#[test]
fn a_caller_s_own_denoiser_runs_on_the_samplers() {
    struct Constant(f32);
    impl Denoiser for Constant {
        fn predict(&mut self, _: &[f32], _: f32, predictions: &mut [f32]) -> anyhow::Result<()> {
            predictions.fill(self.0);
            Ok(())
        }
    }
    let mut schedule = fewstep::ScheduleConfig::default();
    schedule.prediction_type = fewstep::Prediction::Sample;
    let sample = |value, shape| {
        fewstep::sample(&mut Constant(value), &schedule, shape, &Request { count: 2, ..Default::default() })
    };
    let images = sample(0.25, [1, 3, 5]).unwrap();
    assert!(images.dim() == (2, 1, 3, 5) && images.iter().all(|value| (value - 0.25).abs() < 1e-5));
    assert!(sample(f32::NAN, [1, 3, 5]).unwrap_err().is::<NotFinite>());
    assert!(sample(0.0, [usize::MAX, 2, 0]).unwrap_err().is::<InvalidRequest>());
}

fn quick() -> Request {
    Request { steps: Some(2), sampler: Sampler::Ddim, ..Default::default() }
}

#[test]
fn each_request_has_its_own_size_and_adapters_whatever_came_before() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/adapter-v1.safetensors");
    let loaded_so = |options| load(options).unwrap().generate(&quick()).unwrap();
    let plain = loaded_so(LoadOptions::default());
    let wide = loaded_so(LoadOptions { width: Some(24), height: Some(8), ..Default::default() });
    let adapted = loaded_so(LoadOptions { lora: Some(path.into()), ..Default::default() });
    assert_ne!(adapted, plain);

    let mut session = load(LoadOptions::default()).unwrap().session().unwrap();
    let with = |adapters: Vec<Adapter>| Request { adapters, ..quick() };
    for _ in 0..2 {
        assert_eq!(session.generate(&Request { width: Some(24), height: Some(8), ..quick() }).unwrap(), wide);
        assert_eq!(session.generate(&with(vec![Adapter::new(path)])).unwrap(), adapted);
        assert_eq!(session.generate(&quick()).unwrap(), plain);
    }
    assert_eq!(session.generate(&with(vec![Adapter::new(path).with_strength(0.0)])).unwrap(), plain);
    let halves = session.generate(&with(vec![Adapter::new(path).with_strength(0.5); 2])).unwrap();
    let distance = |other: &Array4<f32>| (&halves - other).pow2().sum();
    assert!(distance(&adapted) < 0.1 * distance(&plain));
}

#[test]
fn a_cancelled_request_leaves_the_session_usable() {
    let mut session = load(LoadOptions::default()).unwrap().session().unwrap();
    let expected = session.generate(&quick()).unwrap();
    let request = Request { steps: Some(50), ..quick() };
    let resolved = session.resolve(&request).unwrap();
    let mut evaluations = 0;
    let mut cancel = |_| {
        evaluations += 1;
        request.canceller.cancel();
        ControlFlow::Continue(())
    };
    assert!(session.run(&resolved, Some(&mut cancel), |_, _| Ok(())).unwrap_err().is::<Interrupted>());
    assert_eq!(evaluations, 1);
    assert!(session.generate(&request).unwrap_err().is::<Interrupted>());
    assert_eq!(session.generate(&quick()).unwrap(), expected);
}

#[test]
fn a_request_gives_the_same_image_after_a_trip_through_json() {
    let model = load(LoadOptions::default()).unwrap();
    let image = model.generate(&quick()).unwrap().index_axis_move(ndarray::Axis(0), 0);
    let mask = ndarray::Array2::from_shape_fn((16, 16), |(y, x)| x > 2 * y);
    let request = Request { image: Some(image), mask: Some(mask), spacing: Some(fewstep::Spacing::Karras), ..quick() };
    let copy: Request = serde_json::from_str(&serde_json::to_string(&request).unwrap()).unwrap();
    assert_eq!(model.generate(&copy).unwrap(), model.generate(&request).unwrap());

    let parse = serde_json::from_str::<Request>;
    assert_eq!(parse(r#"{"sampler": "dpm++2m", "adapters": [{"path": "a"}]}"#).unwrap().adapters, [Adapter::new("a")]);
    assert!(parse(r#"{"stepz": 3}"#).unwrap_err().to_string().contains("stepz"));
    assert!(parse(r#"{"mask": {"shape": [2, 2], "values": [true]}}"#).unwrap_err().to_string().contains("[2, 2]"));
}

#[test]
fn an_error_names_the_field_and_a_front_end_spells_it() {
    let error = generate(DeviceOptions::default(), &Request { width: Some(17), ..quick() }).unwrap_err();
    let InvalidRequest(message) = error.downcast_ref().unwrap();
    assert!(message.fields().eq([Field::Width]) && message.starts_with("`width` is 17"));
    assert!(fewstep::describe(&error, |field| format!("size.{field}")).starts_with("size.width is 17"));
}
