//! An instruction set at a precision, and how each layer is computed with it.

use anyhow::{Context, Result};

use super::program::{Form, Op, Program};
use crate::InvalidRequest;
use crate::backend::{DeviceOptions, Precision};
use crate::error::require;
use crate::kernels::{Algorithm, Encoding, Engine, InstructionSet, Layout, level2_cache_bytes};

/// A layer whose weights each serve at most this many rows waits for memory, not for arithmetic.
const MEMORY_BOUND_ROWS: usize = 24;

#[derive(Clone, Copy)]
pub struct Target {
    pub instructions: InstructionSet,
    /// Never `Auto`.
    pub precision: Precision,
}

impl Target {
    pub fn new(instructions: InstructionSet, wanted: Precision) -> Result<Self> {
        let has_half = instructions.layout(true).is_some();
        require!(
            has_half || wanted != Precision::Half,
            "--precision half needs 16-bit arithmetic, which {instructions} lacks; use --precision f32"
        );
        require!(
            instructions.has_byte_products() || wanted != Precision::Int8,
            "--precision int8 needs VNNI or Arm's dot products, which {instructions} lacks; use --precision auto"
        );
        let fastest = if has_half { Precision::Half } else { Precision::F32 };
        Ok(Self { instructions, precision: if wanted == Precision::Auto { fastest } else { wanted } })
    }

    /// The target that the options choose on this CPU, and its engine.
    pub fn here(options: &DeviceOptions) -> Result<(Self, Engine)> {
        let instructions = options.instructions.unwrap_or_else(InstructionSet::best);
        let target = Self::new(instructions, options.precision)?;
        let lacks =
            || format!("--instructions is {instructions}, which this CPU lacks; `fewstep info` lists what it has");
        let engine = Engine::new(instructions, target.precision != Precision::F32, level2_cache_bytes());
        Ok((target, engine.ok_or_else(|| InvalidRequest(lacks()))?))
    }

    pub fn layout(self) -> Result<Layout> {
        self.instructions.layout(self.precision != Precision::F32).context("these instructions lack this precision")
    }

    /// Narrows the weights of the layers that gain by it, and widens those that need it.
    pub fn specialise(self, program: &mut Program) -> Result<()> {
        let (encoding, mut is_bounded) = (self.layout()?.encoding, vec![false; program.maps.len()]);
        // The errors of the first and the last convolution go into the output by the shortest way.
        let mut filtering = program
            .steps
            .iter()
            .enumerate()
            .filter(|(_, step)| matches!(&step.op, Op::Conv(op) if op.conv.filters.kernel != [1, 1]));
        let wide = [filtering.next(), filtering.next_back()].map(|step| step.map(|(index, _)| index));
        for (index, step) in program.steps.iter_mut().enumerate() {
            is_bounded[step.output] = matches!(step.op, Op::Attention { .. } | Op::LayerNorm { .. });
            let varies = step.varies();
            let Op::Conv(op) = &mut step.op else { continue };
            let is_widened = op.is_sensitive && self.precision == Precision::Half;
            if op.reading.upsample && op.conv.keeps_size(op.reading.size) {
                op.conv.filters.algorithm = Algorithm::Doubled;
            } else if !is_widened && (encoding == Encoding::I16 || self.precision == Precision::Int8) {
                // Narrow weights leave room for F(4) in the widest layers too.
                op.conv.filters.algorithm = Algorithm::choose(op.conv.filters.kernel, op.conv.stride, op.conv.size, 0);
            }
            // One scale cannot serve the residual stream, whose channels differ in range by orders of magnitude.
            // An upsampler bears it at a cost of 0.6 dB, since its transforms amplify no error.
            let is_even = op.reading.norm.is_some()
                || op.conv.filters.algorithm == Algorithm::Doubled
                || op.reading.sources.iter().all(|&map| is_bounded[map]);
            if is_widened {
                op.conv.filters.encoding = Some(Encoding::F32);
            } else if self.precision == Precision::Int8 && varies && is_even && !wide.contains(&Some(index)) {
                op.conv.filters.encoding = Some(Encoding::I8);
            } else if encoding == Encoding::I16 && varies && op.conv.rows() <= MEMORY_BOUND_ROWS {
                // Not the time embedding, whose error is the same at every pixel: 12 bits there can cost 15 dB.
                op.conv.filters.encoding = Some(Encoding::I12);
            }
            op.weights.form = Form::Filters(op.conv.filters.clone());
        }
        Ok(())
    }
}
