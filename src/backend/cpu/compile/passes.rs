//! The compiler's passes, in their order.

use anyhow::{Context, Result};

use super::findings::Findings;
use super::schedule::{Compiled, schedule};
use super::select::select;
use super::{activations, single_head};
use crate::backend::cpu::graph::Graph;
use crate::backend::cpu::guard;
use crate::backend::cpu::operator::matcher::Matcher;
use crate::bundle::{Component, Signature};

/// A part of the key of a stored program. Raise it when the same graph compiles to another program.
pub const COMPILER_REVISION: u8 = 8;

/// The program for one image of this signature. It reads no weights, and every layer of the graph is still there.
pub fn compile(component: &Component, signature: &Signature) -> Result<Compiled> {
    let mut model = component.graph()?;
    signature.fix_shapes(model.graph.get_or_insert_default(), 1);
    let graph = Graph::analyse(&model).with_context(|| {
        let shapes: Vec<String> = signature.batched_inputs().map(|input| format!("{:?}", input.shape)).collect();
        format!("the CPU back end cannot read this graph with an input of {}", shapes.join(" and "))
    })?;
    guard::own_code(|| {
        let mut matcher = Matcher::new(&graph);
        let units = select(&mut matcher, signature)?;
        schedule(&model, signature, matcher, units)
    })
}

pub struct ForInference {
    pub compiled: Compiled,
    /// What has been learnt from the weights, if they had to be read.
    pub new_findings: Option<Findings>,
}

/// [`compile`], with layers joined in ways that have no gradients, and with the weights that tract reads in its graph.
pub fn compile_for_inference(
    component: &Component,
    signature: &Signature,
    known: Option<Findings>,
) -> Result<ForInference> {
    let mut compiled = compile(component, signature)?;
    let is_known = known.is_some_and(|known| known.apply(&mut compiled).is_some());
    let weights = (!is_known).then(|| component.weights()).transpose()?;
    guard::own_code(|| {
        let new_findings = weights.map(|weights| Findings::examine(&mut compiled, &weights));
        // An adapter for these layers would have to be merged into weights that such a bundle lacks.
        if component.only_packed.is_none() {
            single_head::fuse(&mut compiled.program);
        }
        activations::fuse(&mut compiled.program);
        Ok(ForInference { compiled, new_findings })
    })
}
