//! Finds the linear layers whose weights come from a quantised file. A lean pack keeps those at their own few bits.

use crate::backend::cpu::ops::Op;
use crate::backend::cpu::ops::conv::ConvOp;
use crate::backend::cpu::program::Program;
use crate::kernels::Compact;
use crate::tensor::{DType, TensorMap};

pub fn mark(program: &mut Program, stored: &TensorMap) {
    for step in &mut program.steps {
        if let Op::Conv(op) = &mut step.op {
            op.grid = grid(op, stored);
        }
    }
}

/// The file's groups must be those of the pack, which run along the inputs.
fn grid(op: &ConvOp, stored: &TensorMap) -> Option<Compact> {
    let DType::Quantised(quantisation) = stored.get(op.weights.name()?)?.dtype() else { return None };
    let grid = quantisation.even_grid();
    let filters = &op.conv.filters;
    let is_aligned = filters.inputs.iter().all(|count| count.is_multiple_of(grid.group));
    let is_plain = filters.kernel == [1, 1] && !filters.transposed && op.weights.projection.is_none();
    (is_aligned && is_plain).then(|| Compact::on_grid(grid.bits, grid.group))
}
