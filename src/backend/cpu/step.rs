//! One operator in a program.

use serde::{Deserialize, Serialize};

use super::operand::MapId;
use super::operator::forward::{Forward, Operands, Workspace};
use super::ops::Op;
use crate::kernels::{self, Pool};

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub op: Op,
    pub output: MapId,
    pub dependence: Dependence,
}

/// Which of the graph's inputs a value depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dependence {
    Constant,
    /// Only the shared input at this index of the signature. The value is kept while that input stays the same, so the
    /// time embedding is computed once for a batch, and a prompt's keys and values once for a request.
    Shared(usize),
    SeveralShared,
    /// An input that each image has its own of, and perhaps others.
    Image,
}

impl Dependence {
    /// That of a value which is computed from both.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Image, _) | (_, Self::Image) => Self::Image,
            (Self::Constant, only) | (only, Self::Constant) => only,
            _ if self == other => self,
            _ => Self::SeveralShared,
        }
    }
}

impl Step {
    pub fn depends_on_image(&self) -> bool {
        self.dependence == Dependence::Image
    }

    /// Computes one image's values into `out`, followed by their statistics if a norm reads them.
    pub fn run(&self, workspace: &mut Workspace, pool: &mut Pool, operands: Operands, out: &mut [f32]) {
        let Operands { memory, bulk_weight, imports } = operands;
        let place = memory.places[self.output];
        let (values, moments) = out.split_at_mut(place.values_len);
        let engine = workspace.engine;
        let mut forward = Forward {
            engine,
            pool,
            scratch: &mut workspace.scratch,
            vectors: &mut workspace.vectors,
            memory,
            bulk_weight,
            imports,
            order: &memory.maps[self.output].order,
            values,
            moments,
        };
        self.op.forward(&mut forward);
        if !forward.moments.is_empty() {
            kernels::compute_moments(engine, forward.pool, forward.values, place.channels, forward.moments);
        }
    }
}
