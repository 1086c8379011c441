//! A layer, and then the product of half its outputs with the GELU of the others, as one step. The
//! wide map between them is never written, so a program that is differentiated goes without this.

use super::super::program::{Form, Op, Program};
use crate::kernels::{Activation, Part, Pointwise, padded};

pub fn fuse(program: &mut Program) {
    for index in (1..program.steps.len()).rev() {
        let wide = program.steps[index - 1].output;
        let (half, of) = (program.maps[wide].order.channels() / 2, program.maps[wide].order.channels());
        let parts = vec![Part { first: half, of }, Part { first: 0, of }];
        let gating = Pointwise { channels: half, activation: Activation::Gelu, parts, multiplies: true };
        let gates = matches!(&program.steps[index].op, Op::Pointwise { pointwise, inputs } if *pointwise == gating && inputs[..] == [wide; 2]);
        if !gates || of != 2 * padded(half) {
            continue;
        }
        let narrow = program.steps[index].output;
        let is_normed = program
            .steps
            .iter()
            .filter_map(|step| step.op.reading())
            .any(|reading| reading.norm.is_some() && reading.sources.contains(&narrow));
        let is_needed =
            !program.is_read_once(wide) || program.segments.iter().any(|segment| segment.steps.start == index);
        let Op::Conv(op) = &mut program.steps[index - 1].op else { continue };
        if !is_needed && !is_normed && op.residual.is_none() && op.gain == 1.0 && op.conv.filters.kernel == [1, 1] {
            op.conv.filters.gated = true;
            op.weights.form = Form::Filters(op.conv.filters.clone());
            program.steps[index - 1].output = program.remove_step(index).output;
        }
    }
}
