//! A copy of one of tract's values as a feature map.

use serde::{Deserialize, Serialize};

use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::operator::backward::Backward;
use crate::backend::cpu::operator::forward::Forward;
use crate::backend::cpu::operator::interface::{Operator, Pattern};
use crate::bundle::Values;

#[derive(Debug, Serialize, Deserialize)]
pub struct ImportOp {
    /// Its place among the values that tract passes to the segment.
    pub index: usize,
}

/// It matches nothing. The scheduler adds one for each map that is read, and that no other step computes.
impl Pattern for ImportOp {}

impl Operator for ImportOp {
    fn describe(&self) -> String {
        "copy from tract".into()
    }

    fn inputs(&self) -> Vec<MapId> {
        Vec::new()
    }

    fn forward(&self, step: &mut Forward) {
        match &step.imports[self.index] {
            Values::F32(values) => step.order.store(values, step.values),
            Values::I64(ids) => {
                step.values.fill(0.0);
                step.order.for_each(|index, place| step.values[place] = ids[index] as f32);
            }
        }
    }

    /// The gradient stays where it is, for the tape's caller to read.
    fn backward(&self, _step: &mut Backward) {}
}
