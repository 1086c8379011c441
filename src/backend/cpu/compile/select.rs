//! Chooses what computes each value: a fused operator, or a node of tract's.
//!
//! The operators' patterns only make offers. A walk back from the outputs then picks the offers and the stock nodes
//! that are needed, so a pattern that matches only in part is simply left to tract.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use tract_onnx::pb::NodeProto;

use crate::backend::cpu::graph::{Graph, inner_value};
use crate::backend::cpu::guard::MOST_STOCK_VALUES;
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::operator::interface::Pattern;
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::ops::Op;
use crate::bundle::{Signature, onnx};
use crate::error::{Field, message};

pub enum Unit<'a> {
    Stock(&'a NodeProto),
    Fused(Match<Op>),
}

/// The matches of [`Pattern::match_node`], by the value that each computes.
type Offers = HashMap<String, Match<Op>>;

/// What the signature's outputs need, in the graph's order.
pub fn select<'a>(matcher: &mut Matcher<'a>, signature: &'a Signature) -> Result<Vec<Unit<'a>>> {
    let graph = matcher.graph;
    let mut offers = Offers::new();
    for node in graph.nodes().iter().rev() {
        if let Some(offer) = Op::match_node(matcher, node) {
            offers.insert(offer.output.name.clone(), offer);
        }
    }
    find_orders(matcher, &offers, signature);

    let mut needed: HashSet<String> = signature.outputs.iter().map(|output| output.name.clone()).collect();
    let mut units = Vec::new();
    for node in graph.nodes().iter().rev() {
        let mut matches = Vec::new();
        let inner = inner_value(node);
        if needed.contains(&inner) {
            matches.extend(Op::match_value(matcher, node, &inner));
        }
        let values = node.output.iter().filter(|&value| needed.contains(value) && graph.folded(value).is_none());
        let all_matched: Option<Vec<_>> =
            values.map(|value| offers.remove(value).or_else(|| Op::match_value(matcher, node, value))).collect();
        match all_matched {
            Some(all) => matches.extend(all),
            None => {
                check_stock_size(graph, node)?;
                needed.extend(onnx::reads(node).into_iter().map(String::from));
                units.push(Unit::Stock(node));
            }
        }
        for chosen in matches {
            needed.extend(chosen.op.inputs().into_iter().map(|map| matcher.maps[map].name.clone()));
            units.push(Unit::Fused(chosen));
        }
    }
    units.reverse();
    Ok(units)
}

/// Follows which axes hold the channels, forwards from the images among the inputs and from the offers.
fn find_orders<'a>(matcher: &mut Matcher<'a>, offers: &Offers, signature: &'a Signature) {
    let graph = matcher.graph;
    for input in signature.batched_inputs() {
        if let Some(order) = graph.image_order(&input.name) {
            matcher.orders.insert(&input.name, order);
        }
    }
    for node in graph.nodes() {
        for value in &node.output {
            let offered = offers.get(value).map(|offer| offer.output.order.clone());
            let order =
                offered.or_else(|| rearranged_order(matcher, node)).or_else(|| Op::value_order(matcher, node, value));
            if let Some(order) = order {
                matcher.orders.insert(value, order);
            }
        }
    }
}

/// The order of the output of `node`, if that only reshapes or transposes a value whose order is known.
fn rearranged_order(matcher: &Matcher, node: &NodeProto) -> Option<Order> {
    node.input.iter().find_map(|input| {
        let operand = Operand::new(input, matcher.orders.get(input.as_str())?.clone());
        Some(matcher.graph.rearranged(&operand, node)?.order)
    })
}

fn check_stock_size(graph: &Graph, node: &NodeProto) -> Result<()> {
    if node.output.iter().any(|value| graph.len(value).is_some_and(|len| len > MOST_STOCK_VALUES)) {
        let NodeProto { op_type, name, .. } = node;
        bail!(message!(
            "its {op_type} node `{name}` makes more than {MOST_STOCK_VALUES} values; lower ",
            Field::Width,
            " and ",
            Field::Height
        ));
    }
    Ok(())
}
