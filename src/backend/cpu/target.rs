//! An instruction set at a precision.

use anyhow::{Context, Result};

use super::operator::interface::Specialisation;
use super::program::Program;
use super::step::Step;
use super::weight::Weight;
use crate::backend::options::{DeviceOptions, Precision};
use crate::error::{Field, invalid, require};
use crate::kernels::{Engine, InstructionSet, Layout, level2_cache_bytes};

#[derive(Clone, Copy)]
pub struct Target {
    pub instructions: InstructionSet,
    /// Never `Auto`.
    pub precision: Precision,
}

/// What `half` computes in with these instructions, if they have it.
pub fn half_encoding(instructions: InstructionSet) -> Option<String> {
    instructions.layout(true).map(|layout| format!("{:?}", layout.encoding).to_lowercase())
}

impl Target {
    pub fn new(instructions: InstructionSet, precision: Precision) -> Result<Self> {
        let has_half = instructions.layout(true).is_some();
        require!(
            has_half || precision != Precision::Half,
            Field::Precision,
            " half needs 16-bit arithmetic, which {instructions} lacks; use ",
            Field::Precision,
            " f32"
        );
        require!(
            instructions.has_int8() || precision != Precision::Int8,
            Field::Precision,
            " int8 needs VNNI or Arm's dot products, which {instructions} lacks; use ",
            Field::Precision,
            " auto"
        );
        let fastest = if has_half { Precision::Half } else { Precision::F32 };
        Ok(Self { instructions, precision: if precision == Precision::Auto { fastest } else { precision } })
    }

    /// The target that the options choose on this CPU.
    pub fn from_options(options: &DeviceOptions) -> Result<Self> {
        Self::new(options.instructions.unwrap_or_else(InstructionSet::best), options.precision)
    }

    /// Fails if this CPU lacks the instructions.
    pub fn engine(self) -> Result<Engine> {
        let instructions = self.instructions;
        Engine::new(instructions, self.precision != Precision::F32, level2_cache_bytes()).ok_or_else(|| {
            invalid!(Field::Instructions, " is {instructions}, which this CPU lacks; `fewstep info` lists what it has")
        })
    }

    pub fn layout(self) -> Result<Layout> {
        self.instructions.layout(self.precision != Precision::F32).context("these instructions lack this precision")
    }

    /// Lets each step choose its algorithm and the encoding of its weights.
    pub fn specialise(self, program: &mut Program) -> Result<()> {
        let encoding = self.layout()?.encoding;
        let first_spatial = program.steps.iter().position(has_spatial_filters);
        let last_spatial = program.steps.iter().rposition(has_spatial_filters);
        let mut has_even_channels = vec![false; program.maps.len()];
        for (index, step) in program.steps.iter_mut().enumerate() {
            let setting = Specialisation {
                precision: self.precision,
                encoding,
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
