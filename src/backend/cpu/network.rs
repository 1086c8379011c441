//! A component that is ready to run on the CPU.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::adapt::OverlayRequest;
use super::compile::Compiled;
use super::executor::{Executor, lock};
use super::overlay::Overlay;
use super::program_store;
use super::runner::{self, Runner};
use super::shared_start::SharedStart;
use super::store::{self, Checking, PackRequest};
use super::target::Target;
use crate::backend::network::{LayerCost, Network};
use crate::backend::options::{DeviceOptions, Precision};
use crate::backend::threads::SharedPool;
use crate::bundle::{Batch, Component, Input, Output, Signature, Values};
use crate::checkpoint::adapter::WeightChanges;
use crate::error::{Field, message};
use crate::progress::Progress;

/// Images that share the work on a timestep. They run one after another, so a batch changes no bit of any.
const BATCH_SIZE: usize = 16;
/// How often the pages of an arena that lies in a file are released.
const RELEASE_INTERVAL: Duration = Duration::from_millis(25);

pub struct CpuNetwork {
    setup: Setup,
    /// What adapters have changed in the weights.
    changes: WeightChanges,
    runner: Runner,
    /// The names of the constants that lie in tract's graph.
    stock_weights: Vec<String>,
    pub(super) executor: Arc<Mutex<Executor>>,
    shared_start: Option<SharedStart>,
    /// One for each input of the signature. A batched input has only its latest values, and only with a shared start.
    recent: Vec<RecentValues>,
    /// The images, and their time, since the costs were last taken.
    evaluations: u32,
    elapsed: Duration,
}

/// What a network is started from, and started again if its pack turns out to be damaged.
#[derive(Clone)]
struct Setup {
    component: Component,
    signature: Signature,
    target: Target,
    low_memory: bool,
    pool: SharedPool,
    progress: Progress,
}

/// The two values of a shared input whose results the executor holds. Guidance alternates between two prompts, whose
/// keys and values are so computed only once.
#[derive(Clone, Default)]
struct RecentValues {
    latest: Values<'static>,
    previous: Values<'static>,
}

impl CpuNetwork {
    pub fn load(
        component: &Component,
        signature: &Signature,
        options: &DeviceOptions,
        pool: &SharedPool,
        progress: &Progress,
    ) -> Result<Self> {
        let setup = Setup {
            component: component.clone(),
            signature: signature.clone(),
            target: Target::from_options(options, component),
            low_memory: options.low_memory,
            pool: pool.clone(),
            // The network outlives the request that it is loaded for.
            progress: progress.for_request(None),
        };
        Self::start(setup, Checking::OnUse, progress)
    }

    fn start(setup: Setup, checking: Checking, progress: &Progress) -> Result<Self> {
        let Setup { ref component, ref signature, ref pool, target, low_memory, .. } = setup;
        let engine = target.engine()?;
        let Compiled { mut program, model } = program_store::program(component, signature)?;
        let request = PackRequest { component, target, low_memory, checking, pool, progress };
        let mut weights = store::packed_weights(&request, &mut program)?;
        let shared_start = SharedStart::find(&program, signature);
        let reusable_steps = shared_start.map_or(0, |start| start.end);
        let executor = Executor::new(program, weights.clone(), engine, pool, low_memory, reusable_steps)?;
        let executor = Arc::new(Mutex::new(executor));
        let initializers = model.graph.iter().flat_map(|graph| &graph.initializer);
        let stock_weights = initializers.map(|tensor| tensor.name.clone()).collect();
        let start_runner = || Runner::new(model, signature, Some(&executor));
        let runner = if pool.threads() > 1 { weights.check_during(start_runner) } else { start_runner() }?;
        lock(&executor).weights = weights;
        Ok(Self {
            changes: WeightChanges::default(),
            runner,
            shared_start,
            stock_weights,
            executor,
            recent: vec![RecentValues::default(); signature.inputs.len()],
            evaluations: 0,
            elapsed: Duration::ZERO,
            setup,
        })
    }

    /// Tells the executor which of one image's shared inputs have changed.
    fn note_shared_inputs(&mut self, inputs: &[Values]) {
        let mut executor = lock(&self.executor);
        executor.forget_changes();
        for (index, values) in inputs.iter().enumerate() {
            let RecentValues { latest, previous } = &mut self.recent[index];
            if self.setup.signature.inputs[index].is_batched || *values == *latest {
                continue;
            }
            std::mem::swap(latest, previous);
            executor.swap_with_previous(index);
            if *values != *latest {
                values.copy_to(latest);
                executor.mark_changed(index);
            }
        }
    }

    /// The steps to leave out, if these inputs differ from the last ones in the prompt alone.
    fn reused_steps(&mut self, inputs: &[Values]) -> usize {
        let Some(start) = self.shared_start else { return 0 };
        let mut is_start_the_same = true;
        let mut has_other_prompt = false;
        for (index, values) in inputs.iter().enumerate() {
            let latest = &mut self.recent[index].latest;
            let is_batched = self.setup.signature.inputs[index].is_batched;
            if is_batched || index == start.timestep {
                is_start_the_same &= *values == *latest;
            } else {
                has_other_prompt |= *values != *latest;
            }
            if is_batched {
                values.copy_to(latest);
            }
        }
        // The very same inputs come only from a benchmark, which means to time every step.
        if is_start_the_same && has_other_prompt { start.end } else { 0 }
    }

    fn run_image(&mut self, batch: &Batch, image: usize, outputs: &mut [Output]) -> Result<()> {
        let start = Instant::now();
        let inputs = self.setup.signature.item(batch, image);
        lock(&self.executor).reused_steps = self.reused_steps(&inputs);
        self.note_shared_inputs(&inputs);
        let results = self.runner.run(&inputs)?;
        ensure!(!lock(&self.executor).is_damaged, "the packed weights are damaged; check the disk");
        for output in outputs {
            let index = self.setup.signature.output_index(output.name)?;
            let shape = &self.setup.signature.outputs[index].shape;
            let result = &results[index];
            ensure!(
                result.shape().strip_prefix(&[1]) == Some(shape),
                "the network returns the shape {:?} in place of {shape:?}",
                result.shape()
            );
            let room = output.values.chunks_exact_mut(result.len()).nth(image);
            let room =
                room.with_context(|| format!("the output `{}` has no room for {} images", output.name, batch.count))?;
            room.copy_from_slice(runner::floats(result)?);
        }
        self.evaluations = self.evaluations.saturating_add(1);
        self.elapsed += start.elapsed();
        Ok(())
    }

    fn run_images(&mut self, batch: &Batch, outputs: &mut [Output]) -> Result<()> {
        let result = (0..batch.count).try_for_each(|image| self.run_image(batch, image, outputs));
        if result.is_err() {
            // The steps that the evaluation did not reach hold nothing for the latest values.
            self.recent.fill(RecentValues::default());
        }
        result
    }

    /// [`Self::run_images`], with an arena that lies in a file kept out of this process's memory.
    fn run_releasing(&mut self, batch: &Batch, outputs: &mut [Output]) -> Result<()> {
        let releaser = lock(&self.executor).releaser();
        let Some(release) = releaser else { return self.run_images(batch, outputs) };
        // Layers go through a map from top to bottom, so they seldom come back to a page that was released.
        std::thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            scope.spawn(move || {
                while ended.recv_timeout(RELEASE_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    release()
                }
            });
            self.run_images(batch, outputs)
        })
    }
}

impl Network for CpuNetwork {
    /// If the first evaluation finds the pack damaged, the pack is made again and the evaluation repeated.
    fn run(&mut self, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        let batch = self.setup.signature.arrange(inputs)?;
        let result = self.run_releasing(&batch, outputs);
        if !lock(&self.executor).is_damaged {
            return result;
        }
        let Setup { component: Component { name, .. }, progress, .. } = &self.setup;
        progress.note(message!(
            "a pack of the {name} network was damaged, and has been replaced in the cache; ",
            "if it is a bundle's own, export that to a new folder with ",
            Field::ExportPack
        ));
        let mut restarted = Self::start(self.setup.clone(), Checking::Now, progress)?;
        restarted.adapt(&self.setup.component, &self.changes, progress)?;
        *self = restarted;
        self.run_releasing(&batch, outputs)
    }

    fn adapt(&mut self, component: &Component, changes: &WeightChanges, progress: &Progress) -> Result<bool> {
        if changes.is_empty() && self.changes.is_empty() {
            return Ok(true);
        }
        // It may be a mended copy of the one that the network was started from.
        self.setup.component = component.clone();
        let Setup { signature, target, pool, .. } = &self.setup;
        let request = OverlayRequest { component, changes, engine: target.engine()?, pool, progress };
        if self.stock_weights.iter().any(|name| changes.affects(name) || self.changes.affects(name)) {
            let mut model = program_store::program(component, signature)?.model;
            request.merge_stock_weights(&mut model)?;
            self.runner = Runner::new(model, signature, Some(&self.executor))?;
        }
        let mut executor = lock(&self.executor);
        // The old overlay goes first, so that the two need not fit together.
        executor.set_overlay(Overlay::default())?;
        let overlay = request.overlay(&executor.program, executor.weights.words())?;
        executor.set_overlay(overlay)?;
        self.recent.fill(RecentValues::default());
        self.changes = changes.clone();
        Ok(true)
    }

    fn batch_size(&self) -> usize {
        BATCH_SIZE
    }

    fn precision(&self) -> Precision {
        self.setup.target.precision
    }

    fn device(&self) -> String {
        self.setup.target.instructions.to_string()
    }

    fn take_costs(&mut self) -> Vec<LayerCost> {
        let mut costs = lock(&self.executor).take_costs();
        let fused: f64 = costs.iter().map(|cost| cost.milliseconds).sum();
        costs.push(LayerCost {
            name: self.runner.stock_operators().into(),
            kind: "stock tract".into(),
            operations: 0,
            milliseconds: 1e3 * std::mem::take(&mut self.elapsed).as_secs_f64() - fused,
        });
        let evaluations = f64::from(std::mem::take(&mut self.evaluations).max(1));
        costs.iter_mut().for_each(|cost| cost.milliseconds /= evaluations);
        costs
    }
}
