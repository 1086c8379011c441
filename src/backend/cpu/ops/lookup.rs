//! A token embedding. tract would copy its whole table to read a few rows.

use serde::{Deserialize, Serialize};
use tract_onnx::pb::NodeProto;

use crate::backend::cpu::embedding_table::EmbeddingTable;
use crate::backend::cpu::graph::{Graph, RESHAPES, int, is};
use crate::backend::cpu::operand::{MapId, Operand, Order};
use crate::backend::cpu::operator::backward::Backward;
use crate::backend::cpu::operator::forward::Forward;
use crate::backend::cpu::operator::interface::{Operator, Pattern, Specialisation};
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::weight::{Constant, Form, Weight};
use crate::backend::options::Precision;
use crate::kernels::padded;

/// The table's row for each id.
#[derive(Debug, Serialize, Deserialize)]
pub struct LookupOp {
    /// A map of one channel.
    ids: MapId,
    table: Weight,
}

/// Maps hold floats, which are exact for ids up to this.
const MOST_ROWS: usize = 1 << f32::MANTISSA_DIGITS;

impl Pattern for LookupOp {
    fn match_node(matcher: &mut Matcher, node: &NodeProto) -> Option<Match<Self>> {
        if !is(node, "Gather") || int(node, "axis", 0) != 0 {
            return None;
        }
        let graph = matcher.graph;
        let [table, ids] = &node.input[..] else { return None };
        let &[rows @ ..=MOST_ROWS, channels] = graph.shape(table)? else { return None };
        let constant @ Constant::Stored(_) = graph.constant(table)? else { return None };
        let ids = importable_ids(graph, ids)?;
        let count = graph.len(ids).or_else(|| graph.integer_input_len(ids))?;
        if count == 1 || graph.len(&node.output[0])? != count * channels {
            return None;
        }
        let op = Self {
            ids: matcher.input(ids, Order::tokens(1, count)),
            table: Weight::new(constant, Form::Table(EmbeddingTable { rows, channels, has_16_bits: false })),
        };
        Some(Match {
            name: node.name.clone(),
            op,
            output: Operand::new(&node.output[0], Order::tokens(channels, count)),
        })
    }
}

/// What `ids` are cast or reshaped from, if that is floats or one of the graph's integer inputs.
fn importable_ids<'a>(graph: &Graph<'a>, mut ids: &'a str) -> Option<&'a str> {
    while graph.shape(ids).is_none() && graph.integer_input_len(ids).is_none() {
        let node = graph.producer(ids).filter(|node| RESHAPES.contains(&node.op_type.as_str()))?;
        ids = node.input.first()?;
    }
    Some(ids)
}

impl Operator for LookupOp {
    fn describe(&self) -> String {
        "lookup".into()
    }

    fn inputs(&self) -> Vec<MapId> {
        vec![self.ids]
    }

    fn weights(&self) -> Vec<&Weight> {
        vec![&self.table]
    }

    fn bulk_weight(&self) -> Option<&Weight> {
        Some(&self.table)
    }

    fn specialise(&mut self, setting: &Specialisation) {
        if let Form::Table(table) = &mut self.table.form {
            table.has_16_bits = setting.is_lean && setting.precision != Precision::F32;
        }
    }

    fn forward(&self, step: &mut Forward) {
        let Form::Table(table) = self.table.form else { unreachable!("a lookup's weight is a table") };
        let channels = step.order.channels();
        let ids = step.memory.values(self.ids).iter().step_by(padded(1));
        for (token, &id) in step.values.chunks_exact_mut(padded(channels)).zip(ids) {
            token.fill(0.0);
            match step.bulk_weight.chunks_exact(table.row_len()).nth(id as usize).filter(|_| id >= 0.0) {
                Some(row) => table.read(row, &mut token[..channels]),
                // A row that does not exist becomes an error at the network's output.
                None => token[0] = f32::NAN,
            }
        }
    }

    fn missing_gradient(&self) -> Option<&'static str> {
        Some("Gather")
    }

    fn backward(&self, _step: &mut Backward) {
        unreachable!("a network with a lookup is not differentiated");
    }
}
