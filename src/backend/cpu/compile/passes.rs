//! The compiler's passes, in their order.

use anyhow::{Context, Result};

use super::schedule::{Compiled, schedule};
use super::select::select;
use super::{activations, grids, sensitivity, single_head};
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

/// [`compile`], with layers joined in ways that have no gradients, and with the weights that tract reads in its graph.
pub fn compile_for_inference(component: &Component, signature: &Signature) -> Result<Compiled> {
    let mut compiled = compile(component, signature)?;
    let weights = component.weights()?;
    guard::own_code(|| {
        sensitivity::mark(&mut compiled.program, &weights);
        single_head::fuse(&mut compiled.program);
        activations::fuse(&mut compiled.program);
        grids::mark(&mut compiled.program, &weights);
        Ok(())
    })?;
    compiled.embed_stock_weights(&weights);
    Ok(compiled)
}
