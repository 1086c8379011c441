//! The tape: a forward pass that keeps its maps, and a backward pass over them.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};

use super::schedule::{Action, Planner};
use super::trained::{self, TapeOptions, Trained};
use super::{border, resources};
use crate::backend::cpu::arena::{self, Place, Readable};
use crate::backend::cpu::compile::{Compiled, compile};
use crate::backend::cpu::guard;
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::operator::backward::{Backward, BackwardSizing};
use crate::backend::cpu::operator::filter_packer::{FilterPacker, Layer};
use crate::backend::cpu::operator::forward::{Memory, Operands};
use crate::backend::cpu::operator::parameters::{self, Parameters};
use crate::backend::cpu::operator::tape_memory::{TapeMemory, TensorGradients};
use crate::backend::cpu::operator::workers::Workers;
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::overlay::Overlay;
use crate::backend::cpu::program::Program;
use crate::backend::cpu::runner::{self, Runner};
use crate::backend::cpu::step::{Dependence, Step};
use crate::backend::cpu::target::Target;
use crate::backend::cpu::weight::{self, Form};
use crate::backend::options::{DeviceOptions, Precision};
use crate::bundle::{Batch, Component, Input, Signature, TensorSpec, Values};
use crate::error::{Field, require};
use crate::kernels::{Engine, Pool};

pub struct Tape {
    program: Program,
    signature: Signature,
    precision: Precision,
    /// The map of each of the signature's outputs.
    outputs: Vec<MapId>,
    trained: Trained,
    /// The most images in one pass.
    images: usize,
    forward_actions: Vec<Action>,
    backward_actions: Vec<Action>,
    /// The stock nodes that compute the program's imports.
    importer: Runner,
    /// The imports of each image of the last forward pass.
    imports: Vec<Vec<Values<'static>>>,
    memory: TapeMemory,
    workers: Workers,
    packer: FilterPacker,
}

/// The gradients that a tape has kept, and the threads to work on them with.
pub struct Gradients<'a> {
    /// In the order of [`Tape::trained`].
    pub tensors: Vec<&'a [f32]>,
    pub engine: Engine,
    pub pool: &'a mut Pool,
}

impl Tape {
    pub fn new(
        component: &Component,
        signature: &Signature,
        device: &DeviceOptions,
        options: &TapeOptions,
    ) -> Result<Self> {
        require!(device.precision != Precision::Int8, Field::Precision, " int8 has no gradients; use half or f32");
        let target = Target::from_options(device, component);
        let engine = target.engine()?;
        let instructions = target.instructions;
        require!(
            device.precision != Precision::Half || engine.layout().encoding.is_scaled(),
            Field::Precision,
            " half has gradients only with 16-bit arithmetic, which {instructions} lacks; use f32"
        );
        let mut compiled = compile(component, signature)?;
        let outputs = border::cut(&mut compiled, signature).context("cannot differentiate this network")?;
        let stored = component.weights()?;
        let trained = trained::trained_tensors(&compiled, &stored, options);
        compiled.embed_stock_weights(&stored);
        let Compiled { program, model } = compiled;
        let requires_grad = trained::requires_grad(&program, &trained, options.input_gradients);
        ensure!(outputs.iter().any(|&map| requires_grad[map]), "this network has no weights that can be trained so");

        let places = program.map_sizes(engine);
        let planner = Planner {
            program: &program,
            sizes: &places,
            outputs: &outputs,
            requires_grad: &requires_grad,
            trained: &trained,
            keeps_gradients: options.keeps_gradients,
            batch_size: options.batch_size,
        };
        let schedule = planner.schedule(options.memory_budget / size_of::<f32>());
        let vectors = program.weights().filter(|weight| matches!(weight.form, Form::Channels(_)));
        let memory = TapeMemory {
            arena: arena::allocate(schedule.arena_len)?,
            maps: program.maps.clone(),
            places,
            gradients: schedule.gradients,
            requires_grad,
            has_gradient: vec![false; program.maps.len()],
            tensors: TensorGradients {
                ranges: schedule.tensor_gradients,
                are_kept: options.keeps_gradients,
                started: HashSet::new(),
            },
            vectors: vec![0.0; weight::lay_out(vectors, engine.layout())],
            count: 0,
        };
        let sizing =
            BackwardSizing { engine, threads: device.thread_count(), images: schedule.images, maps: &program.maps };
        Ok(Self {
            importer: Runner::new(model, signature, None)?,
            workers: resources::workers(&program, &sizing, !trained.is_empty())?,
            packer: guard::own_code(|| resources::filter_packer(&program, &stored, &trained, engine.layout()))?,
            program,
            signature: signature.clone(),
            precision: target.precision,
            outputs,
            trained,
            images: schedule.images,
            forward_actions: schedule.forward,
            backward_actions: schedule.backward,
            imports: Vec::new(),
            memory,
        })
    }

    /// The most images in one pass.
    pub fn images(&self) -> usize {
        self.images
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The names and lengths of the tensors that get gradients.
    pub fn trained(&self) -> &BTreeMap<String, usize> {
        &self.trained
    }

    /// Runs the network on `inputs`, each of which holds a value for every image or one for all.
    pub fn forward(&mut self, parameters: &dyn Parameters, inputs: &[Input]) -> Result<()> {
        let batch = self.signature.arrange(inputs)?;
        ensure!(batch.count <= self.images, "a pass takes at most {} images, not {}", self.images, batch.count);
        self.imports = (0..batch.count).map(|image| self.import(&batch, image)).collect::<Result<_>>()?;
        self.memory.count = batch.count;
        guard::own_code(|| {
            self.pack_vectors(parameters);
            for index in 0..self.forward_actions.len() {
                if let Action::Forward { step, start } = self.forward_actions[index] {
                    self.step_forward(step, start, parameters);
                }
            }
            Ok(())
        })
    }

    /// The program's imports for one image.
    fn import(&mut self, batch: &Batch, image: usize) -> Result<Vec<Values<'static>>> {
        let mut imports = Vec::new();
        for result in self.importer.run(&self.signature.item(batch, image))? {
            let mut copy = Values::default();
            runner::values(&result)?.copy_to(&mut copy);
            imports.push(copy);
        }
        Ok(imports)
    }

    fn pack_vectors(&mut self, parameters: &dyn Parameters) {
        let mut scratch = Vec::new();
        for weight in self.program.weights() {
            if let Form::Channels(counts) = &weight.form {
                let values = parameters::current_values(weight, parameters, &mut scratch);
                weight::pack_channels(values, counts, &mut self.memory.vectors[weight.words()]);
            }
        }
    }

    fn step_forward(&mut self, step: usize, start: usize, parameters: &dyn Parameters) {
        let step = &self.program.steps[step];
        let mut bulk_weight: &[f32] = &[];
        if let Some(weight) = step.op.bulk_weight()
            && let Some(filters) = weight.filters()
        {
            bulk_weight =
                self.packer.pack(&mut self.workers.team, Layer::Forward(step.output), filters, weight, parameters);
        }
        let TapeMemory { arena, maps, places, vectors, count, .. } = &mut self.memory;
        places[step.output].start = start;
        let ranges: Vec<_> = (0..*count).map(|image| places[step.output].image(image)).collect();
        let (writable, pieces) = arena::split(arena, &ranges);
        let mut images: Vec<_> = writable.into_iter().enumerate().collect();
        self.workers.for_each(&mut images, |worker, (image, out)| {
            let memory = Memory {
                maps,
                places,
                arena: Readable(&pieces),
                image: *image,
                weights: vectors,
                overlay: Overlay::none(),
            };
            let operands = Operands { memory, bulk_weight, imports: &self.imports[*image] };
            step.run(&mut worker.workspace, &mut worker.pool, operands, out);
        });
    }

    /// Copies one of the last forward pass's outputs, for all its images.
    pub fn output(&self, name: &str, to: &mut [f32]) -> Result<()> {
        let index = self.signature.output_index(name)?;
        let map = self.outputs[index];
        self.copy_out(&self.signature.outputs[index], map, self.memory.places[map], to)
    }

    /// Copies what lies at `place` for each image, in the row-major order of `map`.
    fn copy_out(&self, port: &TensorSpec, map: MapId, place: Place, to: &mut [f32]) -> Result<()> {
        self.check_len(port, to.len())?;
        for (image, to) in to.chunks_exact_mut(port.len()).enumerate() {
            self.program.maps[map].order.load(&self.memory.arena[place.image(image)], to);
        }
        Ok(())
    }

    fn check_len(&self, port: &TensorSpec, len: usize) -> Result<()> {
        let expected = self.memory.count * port.len();
        ensure!(len == expected, "`{}` has {expected} values in this pass, not {len}", port.name);
        Ok(())
    }

    /// Makes the next backward pass start the tensors' sums anew.
    pub fn clear(&mut self) {
        self.memory.tensors.started.clear();
    }

    /// Follows the last forward pass back from the `gradient` of `output`. No other output may require a gradient.
    pub fn backward(&mut self, parameters: &mut dyn Parameters, output: &str, gradient: &[f32]) -> Result<()> {
        let index = self.signature.output_index(output)?;
        let port = &self.signature.outputs[index];
        let map = self.outputs[index];
        self.check_len(port, gradient.len())?;
        let memory = &mut self.memory;
        ensure!(memory.requires_grad[map], "`{output}` depends on nothing that gets a gradient");
        for (image, values) in gradient.chunks_exact(port.len()).enumerate() {
            self.program.maps[map].order.store(values, &mut memory.arena[memory.gradients[map].image(image)]);
        }
        memory.has_gradient.fill(false);
        memory.has_gradient[map] = true;
        guard::own_code(|| {
            for index in 0..self.backward_actions.len() {
                match self.backward_actions[index] {
                    Action::Forward { step, start } => self.step_forward(step, start, parameters),
                    Action::Backward { step } => self.step_backward(step, parameters),
                }
            }
            Ok(())
        })
    }

    fn step_backward(&mut self, step: usize, parameters: &mut dyn Parameters) {
        let Step { op, output, .. } = &self.program.steps[step];
        assert!(self.memory.has_gradient[*output], "a gradient is missing");
        op.backward(&mut Backward {
            output: *output,
            memory: &mut self.memory,
            workers: &mut self.workers,
            packer: &mut self.packer,
            parameters,
        });
    }

    /// There are no tensors in it without [`TapeOptions::keeps_gradients`].
    pub fn gradients(&mut self) -> Gradients<'_> {
        let TapeMemory { arena, tensors, .. } = &self.memory;
        let kept = tensors.ranges.values().filter(|_| tensors.are_kept);
        let team = &mut self.workers.team;
        Gradients {
            tensors: kept.map(|range| &arena[range.clone()]).collect(),
            engine: team.workspace.engine,
            pool: &mut team.pool,
        }
    }

    /// After a backward pass with [`TapeOptions::input_gradients`]: the gradient of an input, for all images.
    pub fn input_gradient(&self, name: &str, to: &mut [f32]) -> Result<()> {
        let input = self.signature.input(name)?;
        let may_depend_on_input = |step: &&Step| match step.dependence {
            Dependence::Constant => false,
            Dependence::Shared(index) => self.signature.inputs[index].name == name,
            Dependence::SeveralShared => !input.is_batched,
            Dependence::Image => true,
        };
        let value = |map: MapId| self.program.maps[map].name.as_str();
        let is_another_input = |map: MapId| value(map) != name && self.signature.input(value(map)).is_ok();
        let imports = self.program.steps.iter().filter(|step| matches!(step.op, Op::Import(_)));
        let maps: Vec<MapId> =
            imports.filter(may_depend_on_input).map(|step| step.output).filter(|&map| !is_another_input(map)).collect();
        match maps[..] {
            [map] if value(map) == name => self.copy_out(input, map, self.memory.gradients[map], to),
            _ => bail!("cannot differentiate this network: an operator without a gradient reads its input `{name}`"),
        }
    }

    /// Likewise, how the loss would change if the shared inputs moved a little, to those of `nearby`.
    pub fn change_towards(&mut self, nearby: &[Input]) -> Result<f64> {
        let batch = self.signature.arrange(nearby)?;
        let moved_imports = self.import(&batch, 0)?;
        let mut change = 0.0;
        for step in self.program.steps.iter().filter(|step| !step.depends_on_image()) {
            let Op::Import(import) = &step.op else { continue };
            let moved = moved_imports[import.index].to_floats();
            for (image, imports) in self.imports.iter().enumerate() {
                let original = imports[import.index].to_floats();
                let gradient = &self.memory.arena[self.memory.gradients[step.output].image(image)];
                let order = &self.program.maps[step.output].order;
                order.for_each(|index, place| change += f64::from(gradient[place] * (moved[index] - original[index])));
            }
        }
        Ok(change)
    }
}
