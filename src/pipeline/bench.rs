//! Timing one of a model's networks.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::session::Session;
use crate::backend::{LayerCost, Network};
use crate::bundle::names::{DENOISER, TIMESTEP, TOKENS};
use crate::bundle::{ElementType, Input, Output, Signature, Values};
use crate::error::{Field, require};
use crate::family::Conditioning;
use crate::sampler::Generator;

const WARM_UP_RUNS: usize = 2;
const MOST_RUNS: usize = 1_000_000;
const LARGEST_BATCH: usize = 1024;

/// What to time. Start from `BenchOptions::default()`, since fields may be added.
#[derive(Clone, Debug)]
pub struct BenchOptions {
    /// One of the manifest's components.
    pub component: String,
    /// How many evaluations to time.
    pub runs: usize,
    /// The images in each.
    pub count: usize,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { component: DENOISER.into(), runs: 20, count: 1 }
    }
}

/// The time of one evaluation of one image.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// The instructions or the library in use.
    pub device: String,
    /// The precision in use.
    pub precision: String,
    /// The median, in milliseconds.
    pub median_ms: f64,
    /// The least, in milliseconds.
    pub fastest_ms: f64,
    /// Costliest first, where the back end can tell.
    pub layers: Vec<LayerCost>,
}

impl Session {
    /// Times a network at the model's usual size, on noise and the family's first example of a prompt.
    pub fn bench(&mut self, options: &BenchOptions) -> Result<Timing> {
        let BenchOptions { runs, count, .. } = *options;
        require!((1..=MOST_RUNS).contains(&runs), Field::Runs, " is {runs}, but must be from 1 to {MOST_RUNS}");
        require!(
            (1..=LARGEST_BATCH).contains(&count),
            Field::Count,
            " is {count}, but must be from 1 to {LARGEST_BATCH}"
        );
        let component = options.component.as_str();
        let known = self.manifest().components.keys().cloned().collect::<Vec<_>>().join(", ");
        require!(
            self.manifest().components.contains_key(component),
            Field::Component,
            " is {component}, but this model has no such network; it has {known}"
        );
        self.select_own_variant();
        let signature = self.manifest().signature(component, self.sample_shape())?;
        let conditioning = self.example_conditioning(component)?;
        let last_timestep = (self.model.schedule.len() - 1) as f32;
        let network = self.networks.get(component, signature.clone(), count)?;
        let batch_size = network.batch_size().min(count);
        let mut buffers = Buffers::new(&signature, &conditioning, batch_size);

        let mut times = Vec::new();
        for run in 0..WARM_UP_RUNS + runs {
            if run == WARM_UP_RUNS {
                times.clear();
                network.take_costs();
            }
            // The timestep changes as it does in sampling, so that its embedding is timed too.
            buffers.set_timestep(last_timestep * (1 + run % 3) as f32 / 4.0);
            let start = Instant::now();
            for first in (0..count).step_by(batch_size) {
                buffers.evaluate(network, &signature, batch_size.min(count - first))?;
            }
            times.push(1e3 * start.elapsed().as_secs_f64() / count as f64);
        }
        times.sort_by(f64::total_cmp);
        let mut layers = network.take_costs();
        layers.sort_by(|left, right| right.milliseconds.total_cmp(&left.milliseconds));
        Ok(Timing {
            device: network.device(),
            precision: network.precision().to_string(),
            median_ms: times[times.len() / 2],
            fastest_ms: times[0],
            layers,
        })
    }

    /// What a prompt would give the denoiser. Some kernels choose their arithmetic by it, so noise would not do.
    fn example_conditioning(&mut self, component: &str) -> Result<Conditioning> {
        if component != DENOISER {
            return Ok(Conditioning::new());
        }
        let prompt = self.model.family.example_prompts().first().copied();
        // A small vocabulary may make too many tokens of it.
        let prepared = self.prepare(prompt, Field::Prompt).or_else(|_| self.prepare(None, Field::Prompt))?;
        let conditioning = self.encode(&prepared)?;
        self.release_encoders();
        Ok(conditioning)
    }
}

/// The inputs and outputs of one batch, in the signature's order.
struct Buffers {
    inputs: Vec<Input<'static>>,
    outputs: Vec<Vec<f32>>,
}

impl Buffers {
    fn new(signature: &Signature, conditioning: &Conditioning, batch_size: usize) -> Self {
        let mut generator = Generator::new(0);
        let mut inputs = Vec::new();
        for spec in &signature.inputs {
            let copies = if spec.is_batched { batch_size } else { 1 };
            let name = spec.name.clone();
            inputs.push(match conditioning.iter().find(|input| input.name == name).map(|input| &input.values) {
                Some(Values::F32(values)) => Input::floats(name, values.repeat(copies)),
                Some(Values::I64(values)) => Input::integers(name, values.repeat(copies)),
                None if name == TOKENS || spec.element_type == ElementType::I64 => {
                    Input::integers(name, vec![0; copies * spec.len()])
                }
                None => {
                    let mut noise = vec![0.0; copies * spec.len()];
                    generator.fill(&mut noise);
                    Input::floats(name, noise)
                }
            });
        }
        Self { inputs, outputs: signature.outputs.iter().map(|spec| vec![0.0; batch_size * spec.len()]).collect() }
    }

    fn set_timestep(&mut self, timestep: f32) {
        for input in self.inputs.iter_mut().filter(|input| input.name == TIMESTEP) {
            *input = Input::floats(TIMESTEP, vec![timestep]);
        }
    }

    fn evaluate(&mut self, network: &mut dyn Network, signature: &Signature, count: usize) -> Result<()> {
        let mut inputs = Vec::new();
        for (spec, input) in signature.inputs.iter().zip(&self.inputs) {
            let copies = if spec.is_batched { count } else { 1 };
            inputs.push(Input { name: spec.name.as_str().into(), values: input.values.slice(0..copies * spec.len()) });
        }
        let mut outputs = Vec::new();
        for (spec, values) in signature.outputs.iter().zip(&mut self.outputs) {
            outputs.push(Output { name: &spec.name, values: &mut values[..count * spec.len()] });
        }
        network.run(&inputs, &mut outputs)
    }
}
