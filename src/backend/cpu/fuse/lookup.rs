//! A token embedding. tract would copy its whole table to read a few rows.

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, RESHAPES, int, is};
use super::{Fused, Maps};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::{Constant, Form, Op, Weight};

pub fn fuse(graph: &Graph, maps: &mut Maps, node: &NodeProto) -> Option<Fused> {
    let [table, ids] = &(is(node, "Gather") && int(node, "axis", 0) == 0).then_some(node)?.input[..] else {
        return None;
    };
    let (&[rows, channels], constant @ Constant::Stored(_)) = (graph.shape(table)?, graph.constant(table)?) else {
        return None;
    };
    // Maps hold floats, so this takes the ids from before their cast.
    let mut ids = ids;
    while graph.shape(ids).is_none() {
        ids = graph.producer(ids).filter(|node| RESHAPES.contains(&node.op_type.as_str()))?.input.first()?;
    }
    let [count, len] =
        [ids, &node.output[0]].map(|value| graph.shape(value).map(|shape| shape.iter().product::<usize>()));
    let count = count.filter(|&count| count > 1 && Some(count * channels) == len)?;
    let op = Op::Lookup {
        input: maps.id(graph.origin(ids, Order::tokens(1, count))),
        table: Weight::new(constant, Form::Table(rows * channels)),
    };
    Some(Fused { name: node.name.clone(), op, output: Operand::new(&node.output[0], Order::tokens(channels, count)) })
}
