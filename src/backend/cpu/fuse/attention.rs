//! `MatMul(Softmax(scale · MatMul(Q, Kᵀ)), V)`.

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, int, is};
use super::{Fused, Maps};
use crate::backend::cpu::operand::{Factor, Operand, Order};
use crate::backend::cpu::program::Op;
use crate::kernels::Attention;

pub fn fuse(graph: &Graph, maps: &mut Maps, node: &NodeProto) -> Option<Fused> {
    let [weights, value] = &is(node, "MatMul").then_some(node)?.input[..] else { return None };
    let softmax = graph.made_by(graph.before_reshapes(weights), "Softmax")?;
    let (mut scores, mut scale) = (graph.before_reshapes(&softmax.input[0]), 1.0);
    while let Some((input, factor)) =
        graph.made_by(scores, "Mul").or(graph.made_by(scores, "Div")).and_then(|node| graph.scaling(node))
    {
        (scores, scale) = (graph.before_reshapes(input), scale * factor);
    }
    let [query, key] = &graph.made_by(scores, "MatMul")?.input[..] else { return None };

    // Leading axes are all heads, so each operand must have them in full.
    let as_heads = |value: &str| {
        let (heads, &[rows, columns]) = graph.shape(value)?.split_last_chunk()?;
        Some([heads.iter().product(), rows, columns])
    };
    let ([heads, queries, head_size], [.., keys]) = (as_heads(query)?, as_heads(key)?);
    let softmax_shape = graph.shape(&softmax.output[0])?;
    let axis = int(softmax, "axis", if graph.opset >= 13 { -1 } else { 1 });
    let fits = as_heads(key)? == [heads, head_size, keys]
        && as_heads(value)? == [heads, keys, head_size]
        && as_heads(scores)? == [heads, queries, keys]
        && as_heads(weights)? == [heads, queries, keys]
        && as_heads(&node.output[0])? == [heads, queries, head_size]
        && softmax_shape.last() == Some(&keys)
        && (axis == -1 || axis + 1 == softmax_shape.len() as i64)
        && scale > 0.0;

    let (head, within) = (Factor::channels(heads, head_size), Factor::channels(head_size, 1));
    let by_token = |tokens| Order::new([head, Factor::pixels(tokens), within]);
    let orders =
        [(query, by_token(queries)), (key, Order::new([head, within, Factor::pixels(keys)])), (value, by_token(keys))];
    fits.then(|| Fused {
        name: softmax.name.clone(),
        op: Op::Attention {
            attention: Attention { heads, head_size, queries, keys, scale },
            inputs: orders.map(|(value, order)| maps.id(graph.origin(value, order))),
        },
        output: Operand::new(&node.output[0], by_token(queries)),
    })
}
