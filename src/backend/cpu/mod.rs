//! The CPU back end: tract runs the graph, in which runs of our fused operators are single nodes.
//!
//! A graph is compiled once to a [`Program`] (`fuse`), and its weights are packed once for an
//! instruction set (`pack`). Both are stored, so a warm start reads neither the graph's shapes nor
//! the weights.

mod arena;
mod fuse;
mod machine;
mod operand;
mod pack;
mod program;
mod runner;
mod store;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::machine::Machine;
use self::runner::Runner;
use super::{DeviceOptions, LayerCost, Network, Precision};
use crate::bundle::Bundle;
use crate::error::require;
use crate::kernels::{Engine, InstructionSet, Pool, level2_cache_bytes};
use crate::sampler::Denoiser;
use crate::{InvalidRequest, Progress};

pub use store::pack_into_bundle;

/// Images that share the work on a timestep. Each still runs alone, so a batch changes no bit.
const BATCH_SIZE: usize = 16;

pub struct CpuNetwork {
    runner: Runner,
    machine: Arc<Mutex<Machine>>,
    engine: Engine,
    image_len: usize,
    /// The timestep whose results the machine still holds.
    last_timestep: Option<f32>,
    evaluations: u32,
    elapsed: Duration,
}

/// Whether `precision` means 16 bits with these instructions.
fn is_half(instructions: InstructionSet, precision: Precision) -> Result<bool> {
    let has_half = instructions.layout(true).is_some();
    require!(
        has_half || precision != Precision::Half,
        "--precision half needs 16-bit arithmetic, which {instructions} lacks; use --precision f32"
    );
    Ok(has_half && precision != Precision::F32)
}

fn lock(machine: &Mutex<Machine>) -> MutexGuard<'_, Machine> {
    // A failed evaluation leaves nothing that the next one relies on.
    machine.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CpuNetwork {
    pub fn load(bundle: &Bundle, shape: [usize; 3], options: &DeviceOptions, progress: &Progress) -> Result<Self> {
        let instructions = options.instructions.unwrap_or_else(InstructionSet::best);
        let engine = Engine::new(instructions, is_half(instructions, options.precision)?, level2_cache_bytes())
            .ok_or_else(|| {
                InvalidRequest(format!(
                    "--instructions is {instructions}, which this CPU lacks; `fewstep info` lists what it has"
                ))
            })?;
        let (mut program, graph) = store::program(bundle, shape)?;
        let weights = store::packed_weights(bundle, &mut program, engine.layout(), progress)?;
        let pool = Pool::new(options.thread_count()).context("cannot start the threads; lower --threads")?;
        let machine = Arc::new(Mutex::new(Machine::new(program, engine, pool, weights)?));
        let runner = Runner::new(graph, bundle, shape, &machine)?;
        Ok(Self {
            runner,
            machine,
            engine,
            image_len: shape.iter().product(),
            last_timestep: None,
            evaluations: 0,
            elapsed: Duration::ZERO,
        })
    }
}

impl Denoiser for CpuNetwork {
    fn predict(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        for (sample, prediction) in
            samples.chunks_exact(self.image_len).zip(predictions.chunks_exact_mut(self.image_len))
        {
            let start = Instant::now();
            lock(&self.machine).same_timestep = self.last_timestep.take() == Some(timestep);
            self.runner.run(sample, timestep, prediction)?;
            self.last_timestep = Some(timestep);
            self.evaluations = self.evaluations.saturating_add(1);
            self.elapsed += start.elapsed();
        }
        Ok(())
    }
}

impl Network for CpuNetwork {
    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn precision(&self) -> Precision {
        if self.engine.layout().encoding.is_scaled() { Precision::Half } else { Precision::F32 }
    }

    fn device(&self) -> String {
        self.engine.instructions().to_string()
    }

    fn take_costs(&mut self) -> Vec<LayerCost> {
        let mut costs = lock(&self.machine).take_costs();
        let fused: f64 = costs.iter().map(|cost| cost.milliseconds).sum();
        let milliseconds = 1e3 * std::mem::take(&mut self.elapsed).as_secs_f64() - fused;
        costs.push(LayerCost {
            name: self.runner.stock_operators().into(),
            kind: "stock tract".into(),
            operations: 0,
            milliseconds,
        });
        let evaluations = f64::from(std::mem::take(&mut self.evaluations).max(1));
        costs.iter_mut().for_each(|cost| cost.milliseconds /= evaluations);
        costs
    }
}
