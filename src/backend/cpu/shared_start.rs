//! The start of a denoiser that guidance's two passes have in common: all that it does to the sample before it first
//! reads the prompt. In Stable Diffusion 1 and 2 that holds one of the five largest attentions.

use super::ops::Op;
use super::program::Program;
use super::step::{Dependence, Step};
use crate::bundle::Signature;
use crate::bundle::names::TIMESTEP;

#[derive(Clone, Copy)]
pub struct SharedStart {
    /// Of the steps before this one, those that depend on the image read no shared input but the timestep.
    pub end: usize,
    /// The timestep's index in the signature.
    pub timestep: usize,
}

impl SharedStart {
    /// `None` for a network that has no other shared input.
    pub fn find(program: &Program, signature: &Signature) -> Option<Self> {
        let timestep = signature.inputs.iter().position(|input| input.name == TIMESTEP && !input.is_batched)?;
        if signature.inputs.iter().filter(|input| !input.is_batched).count() == 1 {
            return None;
        }
        let is_of_prompt = |map| match program.writer(map).map(|writer| program.steps[writer].dependence) {
            Some(Dependence::Shared(input)) => input != timestep,
            dependence => dependence == Some(Dependence::SeveralShared),
        };
        let may_read_prompt = |step: &Step| match step.op {
            // There is no telling what tract has mixed into a value.
            Op::Import(_) => signature.batched_inputs().all(|input| input.name != program.maps[step.output].name),
            _ => step.op.inputs().into_iter().any(is_of_prompt),
        };
        let end = program.steps.iter().position(|step| step.depends_on_image() && may_read_prompt(step))?;
        Some(Self { end, timestep })
    }
}
