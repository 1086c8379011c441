//! Makes one step of a layer and the activation after it: a ReLU, or the GEGLU gate that multiplies half the outputs by
//! the GELU of the others. The map between the two is then never written, so a program that is differentiated goes
//! without this.

use crate::backend::cpu::ops::Op;
use crate::backend::cpu::program::Program;
use crate::kernels::{ChannelSlice, Nonlinearity, Pointwise, padded};

pub fn fuse(program: &mut Program) {
    for activation in (1..program.steps.len()).rev() {
        let layer = activation - 1;
        let is_relu = is_relu(program, activation);
        if !(is_relu || is_gate(program, activation)) || !is_only_reader(program, activation) {
            continue;
        }
        let Op::Conv(op) = &mut program.steps[layer].op else { continue };
        if op.relu || op.conv.filters.gated {
            continue;
        }
        if is_relu {
            op.relu = true;
        } else if op.residual.is_none() && op.gain == 1.0 && op.conv.filters.kernel == [1, 1] {
            op.change_filters(|filters| filters.gated = true);
        } else {
            continue;
        }
        program.steps[layer].output = program.remove_step(activation).output;
    }
}

/// Whether the step at `index` rectifies the output of the step before it.
fn is_relu(program: &Program, index: usize) -> bool {
    let Op::Pointwise(op) = &program.steps[index].op else { return false };
    let input = program.steps[index - 1].output;
    let channels = program.maps[input].order.channels();
    let parts = vec![ChannelSlice { start: 0, map_channels: channels }];
    op.pointwise == Pointwise { channels, activation: Nonlinearity::Relu, parts, multiplies: false }
        && op.inputs == [input]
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

/// Whether only the step at `index` needs the output of the step before it, and both lie in one segment.
fn is_only_reader(program: &Program, index: usize) -> bool {
    program.is_read_once(program.steps[index - 1].output)
        && program.segments.iter().all(|segment| segment.steps.start != index)
}
