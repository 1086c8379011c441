//! Shares one model between threads, each of which watches its image and one of which gives up:
//! `cargo run --release --example watch -- MODEL`.

use std::ops::ControlFlow;

use fewstep::{Interrupted, LoadOptions, Model, Request};

fn main() -> anyhow::Result<()> {
    let model = Model::load(std::env::args().nth(1).unwrap_or(fewstep::DEFAULT_MODEL.into()), LoadOptions::default())?;
    let watch = |seed: u64, patience: usize| {
        let result = model.generate_watched(&Request { seed, steps: Some(5), ..Request::default() }, |preview| {
            let brightness = preview.estimate.mean().unwrap_or_default();
            println!("seed {seed}, step {} of {}: brightness {brightness:.2}", preview.step, preview.steps);
            if preview.step < patience { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        match result {
            Ok(_) => println!("seed {seed} is finished"),
            Err(error) if error.is::<Interrupted>() => println!("seed {seed} was given up"),
            Err(error) => return Err(error),
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let impatient = scope.spawn(|| watch(1, 2));
        watch(2, usize::MAX).and(impatient.join().expect("the thread does not panic"))
    })
}
