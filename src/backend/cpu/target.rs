//! An instruction set at a precision.

use anyhow::{Context, Result};
use strum::VariantArray;

use super::operator::interface::Specialisation;
use super::program::Program;
use super::step::Step;
use super::weight::Weight;
use crate::backend::options::{DeviceOptions, Precision};
use crate::bundle::Component;
use crate::error::{Field, invalid};
use crate::kernels::{Engine, Filters, InstructionSet, Layout, level2_cache_bytes};

/// A large model's smaller networks, such as a tiny autoencoder, add little to its packs however they are stored.
const LEAST_LEAN_WEIGHTS: usize = 10_000_000;

#[derive(Clone, Copy)]
pub struct Target {
    pub instructions: InstructionSet,
    /// Never `Auto`.
    pub precision: Precision,
    /// The size from which a network gets a lean pack.
    pub least_lean_weights: usize,
}

/// What `half` computes in with these instructions, if they have it.
pub fn half_encoding(instructions: InstructionSet) -> Option<String> {
    instructions.layout(true).map(|layout| format!("{:?}", layout.encoding).to_lowercase())
}

impl Target {
    pub fn new(instructions: InstructionSet, precision: Precision, component: &Component) -> Self {
        // Without 16-bit products `half` only saves memory, at some cost in time.
        let gains_by_half = instructions.layout(true).is_some() || component.is_of_large_model;
        let precision = match precision {
            Precision::Auto if gains_by_half => Precision::Half,
            Precision::Auto => Precision::F32,
            asked => asked,
        };
        let least_lean_weights = match component.only_packed {
            // No other pack can be made for another size.
            Some(_) => 0,
            None if component.is_of_large_model => LEAST_LEAN_WEIGHTS,
            None => usize::MAX,
        };
        Self { instructions, precision, least_lean_weights }
    }

    /// The target that the options choose on this CPU. What they leave open follows a bundle that has only packs.
    pub fn from_options(options: &DeviceOptions, component: &Component) -> Self {
        let packed = component.only_packed.as_ref();
        let is_packed =
            |set: &InstructionSet| packed.is_some_and(|packed| packed.instructions.contains(&set.to_string()));
        let best = || InstructionSet::available().into_iter().rfind(is_packed).unwrap_or_else(InstructionSet::best);
        let usual =
            packed.and_then(|packed| packed.precisions.first()).filter(|_| options.precision == Precision::Auto);
        let usual = Precision::VARIANTS.iter().copied().find(|precision| usual == Some(&precision.to_string()));
        Self::new(options.instructions.unwrap_or_else(best), usual.unwrap_or(options.precision), component)
    }

    fn computes_in_half(self) -> bool {
        self.precision != Precision::F32 && self.instructions.layout(true).is_some()
    }

    /// Fails if this CPU lacks the instructions.
    pub fn engine(self) -> Result<Engine> {
        let instructions = self.instructions;
        Engine::new(instructions, self.computes_in_half(), level2_cache_bytes()).ok_or_else(|| {
            invalid!(Field::Instructions, " is {instructions}, which this CPU lacks; `fewstep info` lists what it has")
        })
    }

    pub fn layout(self) -> Result<Layout> {
        self.instructions.layout(self.computes_in_half()).context("these instructions lack this precision")
    }

    /// Lets each step choose its algorithm and the encoding of its weights.
    pub fn specialise(self, program: &mut Program) -> Result<()> {
        let encoding = self.layout()?.encoding;
        let first_spatial = program.steps.iter().position(has_spatial_filters);
        let last_spatial = program.steps.iter().rposition(has_spatial_filters);
        let weights: usize = program.weights().filter_map(Weight::filters).map(Filters::count).sum();
        let mut has_even_channels = vec![false; program.maps.len()];
        for (index, step) in program.steps.iter_mut().enumerate() {
            let setting = Specialisation {
                precision: self.precision,
                encoding,
                multiplies_bytes: self.precision == Precision::Int8 && self.instructions.has_int8(),
                is_lean: weights >= self.least_lean_weights,
                depends_on_image: step.depends_on_image(),
                is_outermost: [first_spatial, last_spatial].contains(&Some(index)),
                has_even_channels: &has_even_channels,
            };
            step.op.specialise(&setting);
            has_even_channels[step.output] = step.op.has_even_channels();
        }
        Ok(())
    }
}

fn has_spatial_filters(step: &Step) -> bool {
    step.op.bulk_weight().and_then(Weight::filters).is_some_and(|filters| filters.kernel != [1, 1])
}
