//! The CPU back end: tract runs the graph, in which runs of our fused operators are single nodes.
//!
//! A graph is compiled once to a [`Program`] (`fuse`), and its weights are packed once for an
//! instruction set (`pack`). Both are stored, so a warm start reads neither the graph's shapes nor
//! the weights.

mod arena;
mod fuse;
mod guard;
mod machine;
mod operand;
mod pack;
mod packed;
mod program;
mod runner;
mod step;
mod store;
pub mod tape;
mod target;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use self::machine::Machine;
use self::program::Inputs;
use self::runner::{Runner, floats};
use self::store::Checking;
use self::target::Target;
use super::{DeviceOptions, LayerCost, Network, Precision};
use crate::Progress;
use crate::bundle::Component;
use crate::bundle::onnx::Signature;

pub use store::pack_into_bundle;

/// Images that share the work on a timestep. Each still runs alone, so a batch changes no bit.
const BATCH_SIZE: usize = 16;
const RELEASE_EVERY: Duration = Duration::from_millis(25);

/// What a network is started from, and started again if its pack turns out to be damaged.
#[derive(Clone)]
struct Start {
    network: Component,
    signature: Signature,
    options: DeviceOptions,
    progress: Progress,
}

pub struct CpuNetwork {
    runner: Runner,
    machine: Arc<Mutex<Machine>>,
    target: Target,
    start: Start,
    /// The last two values of each shared input, whose results the machine still holds.
    remembered: Vec<[Vec<f32>; 2]>,
    evaluations: u32,
    elapsed: Duration,
}

fn lock(machine: &Mutex<Machine>) -> MutexGuard<'_, Machine> {
    // A failed evaluation leaves nothing that the next one relies on.
    machine.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value that a network's last convolution reads, before any norm, and its channels.
pub fn last_features(network: &Component, signature: &Signature) -> Result<(String, usize)> {
    let (program, _) = fuse::compile(network.graph()?, signature)?;
    let last = program.steps.iter().rev().find(|step| matches!(step.op, program::Op::Conv(_)));
    let reading = last
        .and_then(|step| step.op.reading())
        .filter(|reading| reading.size == signature.inputs[0].1[1..] && !reading.upsample);
    match reading.map(|reading| &reading.sources[..]) {
        Some(&[map]) => Ok((program.maps[map].name.clone(), program.maps[map].order.channels())),
        _ => bail!("this network does not end in a convolution of one feature map, so it has no place for a head"),
    }
}

impl CpuNetwork {
    pub fn load(
        network: &Component,
        signature: &Signature,
        options: &DeviceOptions,
        progress: &Progress,
    ) -> Result<Self> {
        let start = Start {
            network: network.clone(),
            signature: signature.clone(),
            options: options.clone(),
            progress: progress.clone(),
        };
        Self::start(start, Checking::OnUse)
    }

    fn start(start: Start, checking: Checking) -> Result<Self> {
        let Start { network, signature, options, progress } = &start;
        let (target, engine) = Target::here(options)?;
        let (mut program, graph) = store::program(network, signature)?;
        let weights = store::packed_weights(network, &mut program, target, options, checking, progress)?;
        let machine = Arc::new(Mutex::new(Machine::new(program, engine, options, weights)?));
        Ok(Self {
            runner: Runner::new(graph, signature, Some(&machine))?,
            machine,
            target,
            remembered: vec![Default::default(); signature.inputs.len()],
            evaluations: 0,
            elapsed: Duration::ZERO,
            start,
        })
    }

    /// Tells the machine which of the shared inputs have changed.
    fn share(&mut self, inputs: &[&[f32]]) {
        let mut machine = lock(&self.machine);
        // Steps that a failed evaluation did not reach hold nothing.
        if machine.changed != 1 {
            self.remembered.iter_mut().flatten().for_each(Vec::clear);
            machine.changed = Inputs::MAX;
        }
        for (index, (&values, [last, before])) in inputs.iter().zip(&mut self.remembered).enumerate().skip(1) {
            if values != last {
                std::mem::swap(last, before);
                machine.alternate(index, values != last);
                values.clone_into(last);
            }
        }
    }

    fn run_images(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        self.share(inputs);
        for image in 0..inputs[0].len() / self.start.signature.input_len(0) {
            let start = Instant::now();
            let results = self.runner.run(&self.start.signature.item(inputs, image))?;
            ensure!(!lock(&self.machine).is_damaged, "the packed weights are damaged; check the disk");
            lock(&self.machine).changed = 1;
            for ((result, output), (_, shape)) in results.iter().zip(&mut *outputs).zip(&self.start.signature.outputs) {
                ensure!(
                    result.shape().strip_prefix(&[1]) == Some(shape),
                    "the network returns the shape {:?} in place of {shape:?}",
                    result.shape()
                );
                output[image * result.len()..][..result.len()].copy_from_slice(floats(result)?);
            }
            self.evaluations = self.evaluations.saturating_add(1);
            self.elapsed += start.elapsed();
        }
        Ok(())
    }

    /// [`Self::run_images`], with an arena that lies in a file kept out of this process's memory.
    fn run_releasing(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        let releaser = lock(&self.machine).releaser();
        let Some(release) = releaser else { return self.run_images(inputs, outputs) };
        // Layers go through a map from top to bottom, so what they have touched is soon behind them.
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(RELEASE_EVERY) == Err(mpsc::RecvTimeoutError::Timeout) {
                    release()
                }
            });
            self.run_images(inputs, outputs)
        })
    }
}

impl Network for CpuNetwork {
    fn run(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        let result = self.run_releasing(inputs, outputs);
        if !lock(&self.machine).is_damaged {
            return result;
        }
        let Start { network, progress, .. } = &self.start;
        progress.note(&format!(
            "a pack of the {} network was damaged, and has been replaced in the cache; if it is a bundle's own, export that to a new folder with --pack",
            network.role
        ));
        *self = Self::start(self.start.clone(), Checking::Now)?;
        self.run_releasing(inputs, outputs)
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn precision(&self) -> Precision {
        self.target.precision
    }

    fn device(&self) -> String {
        self.target.instructions.to_string()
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
