//! Reverse-mode gradients of a program, on the same kernels that run it.
//!
//! A pass goes layer by layer over several images. Each layer's weights are packed as it is reached,
//! so they may change between passes, and no packed copy of the network is held.

mod backward;
mod border;
mod crew;
mod image;
mod schedule;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tract_onnx::prelude::{TValue, TVec};

use self::crew::{Crew, Layer};
use self::schedule::{Action, Job, Schedule};
use super::arena::{self, Others, Place};
use super::fuse;
use super::program::{self, Constant, Form, MapId, Op, Program, Weight};
use super::runner::{self, Runner, floats};
use super::step::Memory;
use super::target::Target;
use crate::backend::{DeviceOptions, Precision};
use crate::bundle::onnx::{self, Signature};
use crate::bundle::{Component, Weights};
use crate::error::require;
use crate::kernels::{AlignedBuffer, Engine, Pool};

/// The weights that a pass reads.
pub trait Parameters {
    /// A tensor's values, which may be made in `scratch`.
    fn values<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32];

    /// Takes a part of the gradient of a tensor whose gradient the tape does not keep.
    fn receive(&mut self, _name: &str, _gradient: &[f32]) {}
}

impl Parameters for Weights {
    fn values<'a>(&'a self, name: &str, _scratch: &'a mut Vec<f32>) -> &'a [f32] {
        self.values(name)
    }
}

impl Weight {
    fn values<'a>(&'a self, parameters: &'a dyn Parameters, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        match &self.constant {
            Constant::Stored(name) => parameters.values(name, scratch),
            Constant::Inline(values) => values,
        }
    }
}

/// The gradients to compute.
pub struct Wanted<'a> {
    /// Whether to train the tensor of this name.
    pub tensors: &'a dyn Fn(&str) -> bool,
    /// Whether the tape sums and keeps their gradients. If not, they are filters, passed to [`Parameters::receive`].
    pub keeps: bool,
    pub inputs: bool,
    /// Images whose gradients are summed.
    pub batch: usize,
    /// Bytes for feature maps. Fewer images go into a pass to fit, and then maps are computed twice.
    pub budget: usize,
}

pub struct Tape {
    program: Arc<Program>,
    signature: Signature,
    importer: Runner,
    outputs: Vec<MapId>,
    flows: Vec<bool>,
    trained: BTreeMap<String, usize>,
    keeps: bool,
    precision: Precision,
    schedule: Schedule,
    crew: Crew,
    arena: AlignedBuffer,
    /// Where each map was last computed.
    places: Vec<Place>,
    /// The images of this pass, and each one's imports.
    count: usize,
    imports: Vec<TVec<TValue>>,
    /// Whether each map's gradient holds something.
    written: Vec<bool>,
    /// The starts of the tensors' gradients that hold something.
    summed: HashSet<usize>,
    /// The weights that are vectors, and room to make a tensor in.
    vectors: Vec<f32>,
    merged: Vec<f32>,
}

impl Tape {
    pub fn new(network: &Component, signature: &Signature, options: &DeviceOptions, wanted: &Wanted) -> Result<Self> {
        require!(options.precision != Precision::Int8, "--precision int8 has no gradients; use half or f32");
        let ((target, engine), threads) = (Target::here(options)?, options.thread_count());
        let (program, mut graph) = fuse::compile(network.graph()?, signature)?;
        let outputs = border::cut(&program, &mut graph, signature).context("cannot differentiate this network")?;
        let vectors = program.weights().filter(|weight| matches!(weight.form, Form::Channels(_)));
        let vectors_len = program::lay_out(vectors, engine.layout());
        let in_tract = graph.graph.iter().flat_map(|graph| &graph.node).flat_map(onnx::reads).collect();
        let stored = network.weights()?;
        let trained = trained_tensors(&stored, &program, &in_tract, wanted);
        let mut flows = vec![false; program.maps.len()];
        for step in &program.steps {
            let is_trained = |weight: &&Weight| weight.name().is_some_and(|name| trained.contains_key(name));
            flows[step.output] = matches!(step.op, Op::Import(_)) && wanted.inputs
                || step.op.weights().iter().any(is_trained)
                || step.op.inputs().iter().any(|&map| flows[map]);
        }
        ensure!(outputs.iter().any(|&map| flows[map]), "this network has no weights that can be trained so");
        let places = arena::sizes(&program, engine);
        let job = Job {
            program: &program,
            sizes: &places,
            outputs: &outputs,
            flows: &flows,
            trained: &trained,
            keeps: wanted.keeps,
            batch: wanted.batch,
        };
        let schedule = job.schedule(wanted.budget / 4);
        let trained_names = trained.keys().map(String::as_str).collect();

        Ok(Self {
            importer: Runner::new(runner::with_weights(graph, network)?, signature, None)?,
            crew: Crew::new(&program, &stored, engine, [threads, schedule.images], &trained_names)?,
            arena: arena::allocate(schedule.len)?,
            written: vec![false; program.maps.len()],
            program: Arc::new(program),
            signature: signature.clone(),
            outputs,
            flows,
            trained,
            keeps: wanted.keeps,
            precision: target.precision,
            schedule,
            places,
            count: 0,
            imports: Vec::new(),
            summed: HashSet::new(),
            vectors: vec![0.0; vectors_len],
            merged: Vec::new(),
        })
    }

    /// The most images in one pass.
    pub fn images(&self) -> usize {
        self.schedule.images
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The names and lengths of the tensors that get gradients.
    pub fn trained(&self) -> &BTreeMap<String, usize> {
        &self.trained
    }

    /// Runs the network on `inputs`, each of which holds a value for every image or one for all.
    pub fn forward(&mut self, parameters: &dyn Parameters, inputs: &[&[f32]]) -> Result<()> {
        self.count = inputs[0].len() / self.signature.input_len(0);
        assert!((1..=self.images()).contains(&self.count));
        self.imports = (0..self.count)
            .map(|image| self.importer.run(&self.signature.item(inputs, image)))
            .collect::<Result<_>>()?;
        for weight in self.program.weights() {
            if let Form::Channels(counts) = &weight.form {
                super::pack::spread(
                    weight.values(parameters, &mut self.merged),
                    counts,
                    &mut self.vectors[weight.words()],
                );
            }
        }
        (0..self.schedule.actions[0].len()).try_for_each(|index| match self.schedule.actions[0][index] {
            Action::Forward(step, start) => self.step_forward(step, start, parameters),
            Action::Backward(_) => Ok(()),
        })
    }

    fn step_forward(&mut self, step: usize, start: usize, parameters: &dyn Parameters) -> Result<()> {
        let step = &self.program.steps[step];
        self.places[step.output].start = start;
        let mut packed_len = 0;
        if let Op::Conv(op) = &step.op {
            self.crew.pack(
                Layer::Forward(step.output),
                &op.conv.filters,
                op.weights.values(parameters, &mut self.merged),
            );
            packed_len = op.conv.filters.packed_len(self.crew.all.workspace.engine.layout());
        }
        let place = self.places[step.output];
        let (mut out, others) =
            arena::split(&mut self.arena, std::slice::from_ref(&(start..place.image(self.count - 1).end)));
        let images = out[0].chunks_exact_mut(place.len()).enumerate().map(|(image, out)| {
            let memory = Memory {
                maps: &self.program.maps,
                places: &self.places,
                others: Others(&others),
                image,
                weights: &self.vectors,
            };
            Ok((
                memory,
                out,
                if let Op::Import(index) = step.op { Some(floats(&self.imports[image][index])?) } else { None },
            ))
        });
        self.crew.each(&mut images.collect::<Result<Vec<_>>>()?, |worker, (memory, out, import), packed, _| {
            worker.workspace.run(step, *memory, import.unwrap_or(&packed[..packed_len]), out);
        });
        Ok(())
    }

    /// Copies the last forward pass's output of this number, for all its images.
    pub fn output(&self, index: usize, to: &mut [f32]) {
        let map = self.outputs[index];
        for (image, to) in to.chunks_exact_mut(self.signature.output_len(index)).enumerate() {
            self.program.maps[map].order.load(&self.arena[self.places[map].image(image)], to);
        }
    }

    /// Makes the next backward pass start the tensors' sums anew.
    pub fn clear(&mut self) {
        self.summed.clear();
    }

    /// Follows the last forward pass back from `gradient`, which is the last output's. No other output has one.
    pub fn backward(&mut self, parameters: &mut dyn Parameters, gradient: &[f32]) -> Result<()> {
        let (last, program) = (self.outputs.len() - 1, Arc::clone(&self.program));
        self.written.fill(false);
        for (image, values) in gradient.chunks_exact(self.signature.output_len(last)).enumerate() {
            let map = self.outputs[last];
            program.maps[map].order.store(values, &mut self.arena[self.schedule.gradients[map].image(image)]);
            self.written[map] = true;
        }
        for index in 0..self.schedule.actions[1].len() {
            match self.schedule.actions[1][index] {
                Action::Forward(step, start) => self.step_forward(step, start, parameters)?,
                Action::Backward(step) => {
                    assert!(self.written[program.steps[step].output], "a gradient is missing");
                    self.step_backward(&program.steps[step], parameters);
                }
            }
        }
        Ok(())
    }

    /// The kept gradients in the order of [`Self::trained`], and the threads to work on them with.
    pub fn gradients(&mut self) -> (Vec<&[f32]>, (Engine, &mut Pool)) {
        let starts = self.schedule.tensor_gradients.values().filter(|_| self.keeps);
        let gradients = starts.zip(self.trained.values()).map(|(&start, &len)| &self.arena[start..][..len]).collect();
        (gradients, (self.crew.all.workspace.engine, &mut self.crew.all.workspace.pool))
    }

    /// After a backward pass for [`Wanted::inputs`]: the gradient of the first input, for all images.
    pub fn sample_gradient(&self, to: &mut [f32]) -> Result<()> {
        let mut imports = self.program.steps.iter().filter(|step| matches!(step.op, Op::Import(_)) && step.varies());
        let is_sample = |map: &MapId| self.program.maps[*map].name == self.signature.inputs[0].0;
        let map = imports.next().map(|step| step.output).filter(is_sample).filter(|_| imports.next().is_none());
        let map = map.context("cannot differentiate this network: an operator without a gradient reads its image")?;
        for (image, to) in to.chunks_exact_mut(self.signature.input_len(0)).enumerate() {
            self.program.maps[map].order.load(&self.arena[self.schedule.gradients[map].image(image)], to);
        }
        Ok(())
    }

    /// Likewise, how the loss would change if the shared inputs moved a little, to those of `nearby`.
    pub fn change_towards(&mut self, nearby: &[&[f32]]) -> Result<f64> {
        let (moved, mut change) = (self.importer.run(&self.signature.item(nearby, 0))?, 0.0);
        for step in self.program.steps.iter().filter(|step| !step.varies()) {
            let Op::Import(index) = step.op else { continue };
            for image in 0..self.count {
                let (from, to) = (floats(&self.imports[image][index])?, floats(&moved[index])?);
                let gradient = &self.arena[self.schedule.gradients[step.output].image(image)];
                self.program.maps[step.output]
                    .order
                    .for_each(|at, place| change += f64::from(gradient[place] * (to[at] - from[at])));
            }
        }
        Ok(change)
    }
}

/// The wanted tensors, less those that tract also reads and those that stand for groups of channels.
fn trained_tensors(
    weights: &Weights,
    program: &Program,
    in_tract: &HashSet<&str>,
    wanted: &Wanted,
) -> BTreeMap<String, usize> {
    let mut trained = BTreeMap::new();
    let lens: BTreeMap<&str, usize> = weights.shapes().map(|(name, shape)| (name, shape.iter().product())).collect();
    for weight in program.weights() {
        let Some((&name, &len)) = weight.name().and_then(|name| lens.get_key_value(name)) else { continue };
        let is_wanted = match &weight.form {
            Form::Table(_) => false,
            Form::Filters(_) => (wanted.tensors)(name),
            Form::Channels(counts) => wanted.keeps && counts.iter().sum::<usize>() == len && (wanted.tensors)(name),
        };
        *trained.entry(name).or_insert(!in_tract.contains(name)) &= is_wanted;
    }
    trained.into_iter().filter(|(_, is_trained)| *is_trained).map(|(name, _)| (name.into(), lens[name])).collect()
}
