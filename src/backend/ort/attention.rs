//! Puts ONNX Runtime's own fused attention in place of the nodes that fewstep exports for it. Their matrix of scores would
//! take 0.5 GB at 512x512, and sixteen times that at twice the side.

use std::collections::{HashMap, HashSet};

use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, OperatorSetIdProto};

use crate::bundle::onnx::{self, Attribute, INT64};

const DOMAIN: &str = "com.microsoft";
/// The orders that put the heads before the tokens, for the queries and values and for the keys.
const BY_HEAD: [i64; 4] = [0, 2, 1, 3];
const BY_HEAD_TRANSPOSED: [i64; 4] = [0, 2, 3, 1];

pub fn fuse(model: &mut ModelProto) {
    let graph = model.graph.get_or_insert_default();
    let producers = graph.node.iter().flat_map(|node| node.output.iter().map(move |value| (value.as_str(), node)));
    let finder = Finder { graph, producers: producers.collect() };
    let fused: Vec<Option<NodeProto>> = graph.node.iter().map(|node| finder.fused(node)).collect();
    if fused.iter().all(Option::is_none) {
        return;
    }
    for (node, fused) in graph.node.iter_mut().zip(fused) {
        if let Some(fused) = fused {
            *node = fused;
        }
    }
    remove_unread_nodes(graph);
    if model.opset_import.iter().all(|set| set.domain != DOMAIN) {
        model.opset_import.push(OperatorSetIdProto { domain: DOMAIN.into(), version: 1 });
    }
}

struct Finder<'a> {
    graph: &'a GraphProto,
    producers: HashMap<&'a str, &'a NodeProto>,
}

/// A `[batch, tokens, channels]` value, and how its channels are split.
struct Split<'a> {
    tokens: &'a str,
    heads: i64,
    head_size: i64,
}

impl<'a> Finder<'a> {
    /// The node that replaces `joining`, if that is the reshape which joins an attention's heads.
    fn fused(&self, joining: &'a NodeProto) -> Option<NodeProto> {
        let &[0, 0, channels] = &self.new_shape(joining)?[..] else { return None };
        let mixing = self.made_by(self.before_transpose(&joining.input[0], BY_HEAD)?, "MatMul")?;
        let softmax = self.made_by(mixing.input.first()?, "Softmax")?;
        let scoring = self.made_by(softmax.input.first()?, "MatMul")?;
        let query = self.split(scoring.input.first()?, BY_HEAD)?;
        let key = self.split(scoring.input.get(1)?, BY_HEAD_TRANSPOSED)?;
        let value = self.split(mixing.input.get(1)?, BY_HEAD)?;
        let is_over_keys = softmax.attribute.iter().any(|attribute| attribute.name == "axis" && attribute.i == -1);
        let is_alike = |other: &Split| other.heads == query.heads && other.head_size == query.head_size;
        if !(is_over_keys
            && is_alike(&key)
            && is_alike(&value)
            && query.heads.checked_mul(query.head_size) == Some(channels))
        {
            return None;
        }
        // The queries are already scaled.
        let attributes = [("num_heads", Attribute::Int(query.heads)), ("scale", Attribute::Float(1.0))];
        let inputs = [query.tokens, key.tokens, value.tokens];
        let node = onnx::node("MultiHeadAttention", &inputs, joining.output.first()?, &attributes);
        Some(NodeProto { domain: DOMAIN.into(), ..node })
    }

    fn made_by(&self, value: &str, op_type: &str) -> Option<&'a NodeProto> {
        self.producers.get(value).copied().filter(|node| node.op_type == op_type)
    }

    fn before_transpose(&self, value: &str, order: [i64; 4]) -> Option<&'a str> {
        let node = self.made_by(value, "Transpose")?;
        let has_order = node.attribute.iter().any(|attribute| attribute.name == "perm" && attribute.ints == order);
        node.input.first().filter(|_| has_order).map(String::as_str)
    }

    /// The constant shape that a `Reshape` gives.
    fn new_shape(&self, node: &NodeProto) -> Option<Vec<i64>> {
        let name = node.input.get(1).filter(|_| node.op_type == "Reshape")?;
        let shape = self.graph.initializer.iter().find(|tensor| tensor.name == *name && tensor.data_type == INT64)?;
        Some(shape.raw_data.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect())
    }

    fn split(&self, value: &str, order: [i64; 4]) -> Option<Split<'a>> {
        let reshape = self.made_by(self.before_transpose(value, order)?, "Reshape")?;
        let &[0, 0, heads @ (1..), head_size @ (1..)] = &self.new_shape(reshape)?[..] else { return None };
        Some(Split { tokens: &reshape.input[0], heads, head_size })
    }
}

fn remove_unread_nodes(graph: &mut GraphProto) {
    let mut needed: HashSet<String> = graph.output.iter().map(|output| output.name.clone()).collect();
    graph.node.reverse();
    graph.node.retain(|node| {
        let is_needed = node.output.iter().any(|value| needed.contains(value));
        if is_needed {
            needed.extend(onnx::reads(node).into_iter().map(String::from));
        }
        is_needed
    });
    graph.node.reverse();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bundle::Bundle;

    #[test]
    fn every_attention_of_an_exported_u_net_is_fused() {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bundle-v4");
        let mut model = Bundle::open(folder.as_ref()).unwrap().denoiser().graph().unwrap();
        let count = |model: &ModelProto, op_type: &str| {
            model.graph.iter().flat_map(|graph| &graph.node).filter(|node| node.op_type == op_type).count()
        };
        let attentions = count(&model, "Softmax");
        fuse(&mut model);
        assert!(attentions > 0 && count(&model, "Softmax") == 0);
        assert_eq!(count(&model, "MultiHeadAttention"), attentions);
    }
}
