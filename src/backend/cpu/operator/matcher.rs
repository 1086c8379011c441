//! What operators' patterns share while a graph is compiled.

use std::collections::{HashMap, HashSet};

use crate::backend::cpu::graph::Graph;
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::weight::{ByChannel, Form, Weight};

/// An operator, and the value of the graph that it computes.
pub struct Match<T> {
    /// The name that `bench` shows.
    pub name: String,
    pub op: T,
    pub output: Operand,
}

impl<T> Match<T> {
    pub fn map<U>(self, wrap: impl FnOnce(T) -> U) -> Match<U> {
        Match { name: self.name, op: wrap(self.op), output: self.output }
    }
}

pub struct Matcher<'a> {
    pub graph: &'a Graph<'a>,
    /// The feature maps that matches refer to, by their [`MapId`].
    pub maps: Vec<Operand>,
    ids: HashMap<Operand, MapId>,
    /// The order of each value whose channels are known. It is filled in after every node has been tried.
    pub orders: HashMap<&'a str, Order>,
    /// The outputs of the nodes that are already in some operator's epilogue.
    pub absorbed: HashSet<String>,
}

impl<'a> Matcher<'a> {
    pub fn new(graph: &'a Graph<'a>) -> Self {
        Self { graph, maps: Vec::new(), ids: HashMap::new(), orders: HashMap::new(), absorbed: HashSet::new() }
    }

    pub fn id(&mut self, operand: Operand) -> MapId {
        *self.ids.entry(operand).or_insert_with_key(|operand| {
            self.maps.push(operand.clone());
            self.maps.len() - 1
        })
    }

    /// The map to read for `value` in this order, through any reshapes and transposes.
    pub fn input(&mut self, value: &str, order: Order) -> MapId {
        self.id(self.graph.origin(value, order))
    }

    pub fn channels(&self, map: MapId) -> usize {
        self.maps[map].order.channels()
    }

    /// A value with an element for each channel of concatenated maps with these channel counts.
    pub fn by_channel(&mut self, value: &str, counts: Vec<usize>) -> ByChannel {
        match self.graph.constant(value) {
            Some(constant) => ByChannel::Weight(Weight::new(constant, Form::Channels(counts))),
            None => ByChannel::Map(self.input(value, Order::planar(counts.iter().sum(), 1))),
        }
    }
}
