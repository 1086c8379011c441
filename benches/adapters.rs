//! Times a session's changes of adapters: `cargo bench --bench adapters -- MODEL ADAPTER...`.
//!
//! It prints a line for each change, with the milliseconds from the request to a denoiser that is ready to run.

use std::time::Instant;

use anyhow::{Context, Result};
use fewstep::{Adapter, LoadOptions, Model, Request, Session};

fn time_change(session: &mut Session, label: &str, adapters: Vec<Adapter>) -> Result<()> {
    let request = Request { prompt: Some("a cat".into()), cfg_scale: Some(1.0), adapters, ..Request::default() };
    let start = Instant::now();
    let resolved = session.resolve(&request)?;
    session.precision(&resolved)?;
    println!("{:10.1} ms  {label}", 1e3 * start.elapsed().as_secs_f64());
    Ok(())
}

fn main() -> Result<()> {
    let mut words = std::env::args().skip(1).filter(|word| word != "--bench");
    let model = words.next().context("name a model that takes a prompt, and then its adapters")?;
    let mut session = Model::load(model, LoadOptions::default())?.session()?;
    time_change(&mut session, "start", Vec::new())?;
    time_change(&mut session, "no change", Vec::new())?;
    for path in words {
        let adapter = Adapter::new(&path);
        time_change(&mut session, &format!("to {path}"), vec![adapter.clone()])?;
        time_change(&mut session, &format!("strength of {path}"), vec![adapter.with_strength(0.5)])?;
    }
    time_change(&mut session, "back to none", Vec::new())
}
