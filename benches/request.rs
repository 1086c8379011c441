//! Times one request through the library, for `tools/bench_features.py`.
//!
//! `cargo bench --bench request -- CASE.json` prints the seconds that the model takes to load, that the request then
//! takes, and that it takes again.

use std::path::PathBuf;
use std::time::Instant;

use fewstep::anyhow::Result;
use fewstep::{LoadOptions, Model, Request};

#[derive(serde::Deserialize)]
struct Case {
    model: PathBuf,
    vae: Option<PathBuf>,
    control_net: Option<PathBuf>,
    embedding: Option<PathBuf>,
    request: Request,
}

fn main() -> Result<()> {
    // A bare `cargo bench` runs it without a case.
    let Some(path) = std::env::args().nth(1).filter(|argument| argument.ends_with(".json")) else { return Ok(()) };
    let Case { model, vae, control_net, embedding, request } = serde_json::from_slice(&std::fs::read(path)?)?;
    let options = LoadOptions { vae, control_net, embeddings: embedding.into_iter().collect(), ..Default::default() };
    let start = Instant::now();
    let model = Model::load(model, options)?;
    let mut seconds = vec![start.elapsed().as_secs_f64()];
    for _ in 0..2 {
        let start = Instant::now();
        model.generate(&request)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    println!("{seconds:?}");
    Ok(())
}
