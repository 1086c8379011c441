//! How a graph on the disk holds weights that are not `f32`.
//!
//! Graphs compute in `f32`. A narrower weight `w` is stored as the initialiser `w/stored` and a `Cast` from that to
//! `w`, which any ONNX runtime understands. Our own back ends read the graph without those casts, and convert each
//! tensor as they pack it.

use std::collections::HashSet;

use tract_onnx::pb::{GraphProto, TensorProto};

use super::onnx::{self, Attribute, FLOAT};

const SUFFIX: &str = "/stored";

fn is_narrow(tensor: &TensorProto) -> bool {
    onnx::is_external(tensor) && tensor.data_type != FLOAT
}

/// The name of the weight that a stored initialiser holds.
pub fn weight_name(tensor: &TensorProto) -> &str {
    tensor.name.strip_suffix(SUFFIX).filter(|_| is_narrow(tensor)).unwrap_or(&tensor.name)
}

pub fn add_casts(graph: &mut GraphProto) {
    let mut casts = Vec::new();
    for tensor in graph.initializer.iter_mut().filter(|tensor| is_narrow(tensor)) {
        let stored = format!("{}{SUFFIX}", tensor.name);
        casts.push(onnx::node("Cast", &[&stored], &tensor.name, &[("to", Attribute::Int(FLOAT.into()))]));
        tensor.name = stored;
    }
    graph.node.splice(0..0, casts);
}

/// Afterwards every external tensor is declared as `f32`, so its location no longer says how to read it.
pub fn remove_casts(graph: &mut GraphProto) {
    let mut stored = HashSet::new();
    for tensor in graph.initializer.iter_mut().filter(|tensor| is_narrow(tensor)) {
        let name = weight_name(tensor).to_owned();
        stored.insert(std::mem::replace(&mut tensor.name, name));
        tensor.data_type = FLOAT;
    }
    graph.node.retain(|node| !node.input.first().is_some_and(|input| node.op_type == "Cast" && stored.contains(input)));
}
