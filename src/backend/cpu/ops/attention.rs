//! `MatMul(Softmax(scale · MatMul(Q, Kᵀ)), V)`, perhaps with a causal mask, and without a matrix of scores.

use serde::{Deserialize, Serialize};
use tract_onnx::pb::NodeProto;

use crate::backend::cpu::graph::{Graph, either_way, int, is};
use crate::backend::cpu::operand::{Factor, MapId, Operand, Order};
use crate::backend::cpu::operator::backward::{Backward, BackwardSizing};
use crate::backend::cpu::operator::forward::Forward;
use crate::backend::cpu::operator::interface::{Operator, Pattern};
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::operator::workers::{BackwardScratch, Worker};
use crate::kernels::gradient::{self, AttentionMaps};
use crate::kernels::{Attention, Engine, Qkv};

#[derive(Debug, Serialize, Deserialize)]
pub struct AttentionOp {
    pub attention: Attention,
    pub inputs: Qkv<MapId>,
}

impl Pattern for AttentionOp {
    fn match_node(matcher: &mut Matcher, node: &NodeProto) -> Option<Match<Self>> {
        if !is(node, "MatMul") {
            return None;
        }
        let graph = matcher.graph;
        let [probabilities, value] = &node.input[..] else { return None };
        let softmax = graph.made_by(graph.before_reshapes(probabilities), "Softmax")?;
        let mut scores = graph.before_reshapes(&softmax.input[0]);
        let unmasked = before_causal_mask(graph, scores);
        scores = unmasked.map_or(scores, |unmasked| graph.before_reshapes(unmasked));
        let mut scale = 1.0;
        while let Some(scaling) = graph.producer(scores).and_then(|node| graph.scaling(node)) {
            scores = graph.before_reshapes(scaling.input);
            scale *= scaling.factor;
        }
        let [query, key] = &graph.made_by(scores, "MatMul")?.input[..] else { return None };

        let [heads, queries, head_size] = matrices_shape(graph, query)?;
        let [.., keys] = matrices_shape(graph, key)?;
        let softmax_shape = graph.shape(&softmax.output[0])?;
        let axis = int(softmax, "axis", if graph.opset >= 13 { -1 } else { 1 });
        // All leading axes count as heads, so no operand may be broadcast along them.
        let fits = matrices_shape(graph, key)? == [heads, head_size, keys]
            && matrices_shape(graph, value)? == [heads, keys, head_size]
            && matrices_shape(graph, scores)? == [heads, queries, keys]
            && matrices_shape(graph, probabilities)? == [heads, queries, keys]
            && matrices_shape(graph, &node.output[0])? == [heads, queries, head_size]
            && softmax_shape.last() == Some(&keys)
            && (axis == -1 || axis + 1 == softmax_shape.len() as i64)
            && scale > 0.0
            && unmasked.is_none_or(|unmasked| matrices_shape(graph, unmasked) == Some([heads, queries, keys]));
        if !fits {
            return None;
        }

        let head = Factor::channels(heads, head_size);
        let within_head = Factor::channels(head_size, 1);
        let by_token = |tokens| Order::new([head, Factor::pixels(tokens), within_head]);
        let inputs = Qkv {
            query: matcher.input(query, by_token(queries)),
            key: matcher.input(key, Order::new([head, within_head, Factor::pixels(keys)])),
            value: matcher.input(value, by_token(keys)),
        };
        let attention = Attention { heads, head_size, queries, keys, scale, is_causal: unmasked.is_some() };
        Some(Match {
            name: softmax.name.clone(),
            op: Self { attention, inputs },
            output: Operand::new(&node.output[0], by_token(queries)),
        })
    }
}

/// What `scores` are before a constant is added that hides each token's later ones.
fn before_causal_mask<'a>(graph: &Graph<'a>, scores: &str) -> Option<&'a str> {
    // Exporters write anything from this to minus infinity.
    const HIDING: f32 = -1e4;
    let [_, queries, keys] = matrices_shape(graph, scores)?;
    let is_causal = |mask: &str| {
        let is_right = |(at, &term): (usize, &f32)| if at % keys > at / keys { term <= HIDING } else { term == 0.0 };
        matrices_shape(graph, mask) == Some([1, queries, keys])
            && graph.elements::<f32>(mask).is_some_and(|terms| terms.iter().enumerate().all(is_right))
    };
    either_way(graph.made_by(scores, "Add")?).find(|&(_, mask)| is_causal(mask)).map(|(unmasked, _)| unmasked)
}

/// The number of matrices in a value, their rows and their columns.
fn matrices_shape(graph: &Graph, value: &str) -> Option<[usize; 3]> {
    let (leading, &[rows, columns]) = graph.shape(value)?.split_last_chunk()?;
    Some([leading.iter().product(), rows, columns])
}

impl Operator for AttentionOp {
    fn describe(&self) -> String {
        let Attention { heads, head_size, queries, keys, .. } = self.attention;
        format!("attention {heads}x{head_size} on {queries}x{keys} tokens")
    }

    fn operations(&self) -> usize {
        self.attention.operations()
    }

    fn inputs(&self) -> Vec<MapId> {
        self.inputs.into_array().into()
    }

    fn has_even_channels(&self) -> bool {
        true
    }

    fn scratch_len(&self, engine: Engine, threads: usize) -> usize {
        self.attention.scratch_len(engine, threads)
    }

    fn forward(&self, step: &mut Forward) {
        let inputs = self.inputs.map(|map| step.memory.values(map));
        self.attention.run(step.engine, step.pool, inputs, step.values, step.scratch);
    }

    fn missing_gradient(&self) -> Option<&'static str> {
        self.attention.is_causal.then_some("causal attention")
    }

    fn saved_for_backward(&self, output: MapId) -> Vec<MapId> {
        [self.inputs(), vec![output]].concat()
    }

    fn backward_scratch(&self, sizing: &BackwardSizing) -> BackwardScratch {
        BackwardScratch {
            scratch: self.attention.gradient_scratch_len(sizing.engine, sizing.threads),
            input_gradient: self.inputs().iter().map(|&map| sizing.maps[map].stored_len()).sum(),
            ..Default::default()
        }
    }

    /// The scores are computed again.
    fn backward(&self, step: &mut Backward) {
        let output = step.output;
        let channels = self.attention.heads * self.attention.head_size;
        step.for_each_image(&self.inputs(), |Worker { workspace, pool, input_gradient, .. }, image| {
            let engine = workspace.engine;
            let inputs = self.inputs.map(|map| image.memory.values(map));
            let maps =
                AttentionMaps { inputs, output: image.memory.values(output), output_gradient: image.output_gradient };
            // The kernel overwrites its results, and two inputs may be one map. So they go to a buffer first.
            let (query, rest) = input_gradient.split_at_mut(inputs.query.len());
            let (key, rest) = rest.split_at_mut(inputs.key.len());
            let value = &mut rest[..inputs.value.len()];
            let gradients = Qkv { query: &mut *query, key: &mut *key, value: &mut *value };
            self.attention.gradients(engine, pool, maps, gradients, &mut workspace.scratch);
            for (map, result) in self.inputs.into_array().into_iter().zip([query, key, value]) {
                gradient::output_gradient(
                    engine,
                    pool,
                    result,
                    channels,
                    1.0,
                    image.target(map),
                    &mut workspace.scratch,
                );
            }
        });
    }
}
