//! Makes one step of a linear layer and its GEGLU gate, which multiplies half its outputs by the GELU of the others.
//! The map between the two is then never written, so a program that is differentiated goes without this.

use crate::backend::cpu::ops::Op;
use crate::backend::cpu::program::Program;
use crate::kernels::{ChannelSlice, Nonlinearity, Pointwise, padded};

pub fn fuse(program: &mut Program) {
    for gate in (1..program.steps.len()).rev() {
        let layer = gate - 1;
        if !is_gate(program, gate) || !is_only_for_gate(program, gate) {
            continue;
        }
        let Op::Conv(op) = &mut program.steps[layer].op else { continue };
        if op.residual.is_none() && op.gain == 1.0 && op.conv.filters.kernel == [1, 1] {
            op.change_filters(|filters| filters.gated = true);
            program.steps[layer].output = program.remove_step(gate).output;
        }
    }
}

/// Whether the step at `index` gates the output of the step before it, in a way that an epilogue can.
fn is_gate(program: &Program, index: usize) -> bool {
    let step = &program.steps[index];
    let Op::Pointwise(op) = &step.op else { return false };
    let ungated = program.steps[index - 1].output;
    let map_channels = program.maps[ungated].order.channels();
    let half = map_channels / 2;
    let parts = vec![ChannelSlice { start: half, map_channels }, ChannelSlice { start: 0, map_channels }];
    op.pointwise == Pointwise { channels: half, activation: Nonlinearity::Gelu, parts, multiplies: true }
        && op.inputs == [ungated, ungated]
        && map_channels == 2 * padded(half)
        // A gated epilogue gathers no statistics.
        && program.normalised_maps().all(|map| map != step.output)
}

/// Whether nothing else needs the output of the step before `gate`, and both lie in one segment.
fn is_only_for_gate(program: &Program, gate: usize) -> bool {
    program.is_read_once(program.steps[gate - 1].output)
        && program.segments.iter().all(|segment| segment.steps.start != gate)
}
