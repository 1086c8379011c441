//! What an operator does to its input as it reads it: concatenation, group norm, affine terms, SiLU and upsampling.
//! None of these results is stored.

use serde::{Deserialize, Serialize};
use tract_onnx::prelude::TVec;

use super::forward::{Memory, add_to, multiply_by};
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::weight::{ByChannel, Weight};
use crate::kernels::{self, Input, InputMap, padded};

/// Its parts are applied in the order of the fields.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prologue {
    /// The maps that are concatenated along their channels.
    pub sources: Vec<MapId>,
    pub norm: Option<GroupNorm>,
    pub affine: Vec<AffineTerm>,
    pub silu: bool,
    pub upsample: bool,
    /// Height and width, after upsampling.
    pub size: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupNorm {
    pub groups: usize,
    pub epsilon: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AffineTerm<T = ByChannel> {
    pub kind: TermKind,
    pub values: T,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum TermKind {
    Scale,
    Shift,
}

/// The channels of concatenated maps, with their padding.
pub fn depth(sources: &[InputMap]) -> usize {
    sources.iter().map(|source| padded(source.channels)).sum()
}

impl Prologue {
    /// Every map that it reads.
    pub fn maps(&self) -> Vec<MapId> {
        let terms = self.affine.iter().filter_map(|term| term.values.map());
        self.sources.iter().copied().chain(terms).collect()
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.affine.iter().filter_map(|term| term.values.weight())
    }

    pub fn input_maps<'a>(&self, memory: Memory<'a>) -> TVec<InputMap<'a>> {
        self.sources.iter().map(|&map| memory.input_map(map)).collect()
    }

    /// The input for a kernel. The norm and the affine terms are folded into the start of `scale` and `shift`.
    pub fn prepare<'a>(
        &self,
        memory: Memory,
        sources: &'a [InputMap<'a>],
        scale: &'a mut [f32],
        shift: &'a mut [f32],
    ) -> Input<'a> {
        let scale = &mut scale[..depth(sources)];
        let shift = &mut shift[..depth(sources)];
        self.normalise(sources, scale, shift);
        fold_affine(&self.affine, memory, scale, shift);
        self.input(sources, scale, shift)
    }

    /// The input for a kernel, given the `scale` and `shift` that the norm and the affine terms fold to.
    pub fn input<'a>(&self, sources: &'a [InputMap<'a>], scale: &'a [f32], shift: &'a [f32]) -> Input<'a> {
        Input { sources, size: self.size, upsample: self.upsample, scale, shift, silu: self.silu }
    }

    /// Sets `scale` and `shift` to the norm, or to the identity if there is none.
    pub fn normalise(&self, sources: &[InputMap], scale: &mut [f32], shift: &mut [f32]) {
        scale.fill(1.0);
        shift.fill(0.0);
        if let Some(norm) = self.norm {
            kernels::group_norm_affine(sources, norm.groups, norm.epsilon, scale, shift);
        }
    }
}

/// Makes `scale` and `shift` apply these terms too, after what they already do.
pub fn fold_affine(terms: &[AffineTerm], memory: Memory, scale: &mut [f32], shift: &mut [f32]) {
    for term in terms {
        let values = memory.by_channel(&term.values);
        match term.kind {
            TermKind::Scale => {
                multiply_by(scale, values);
                multiply_by(shift, values);
            }
            TermKind::Shift => add_to(shift, values),
        }
    }
}
