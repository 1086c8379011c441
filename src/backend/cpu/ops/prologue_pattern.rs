//! The pattern of a prologue, which several operators share. It is matched backwards from what reads it: upsampling,
//! SiLU, affine terms, a norm, concatenation.

use super::layer_norm::LayerNormNodes;
use crate::backend::cpu::graph::{Graph, either_way, float, int, text};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::operator::matcher::Matcher;
use crate::backend::cpu::operator::prologue::{AffineTerm, GroupNorm, Prologue, TermKind};
use crate::kernels::padded;

/// More than an exporter puts after one norm. It bounds the search, which tries both operands.
const MOST_AFFINE_TERMS: usize = 4;

/// As much as can be folded into reading `value`, whose height and width are `size`.
pub fn match_prologue(matcher: &mut Matcher, value: &str, order: Order, size: [usize; 2]) -> Prologue {
    let graph = matcher.graph;
    let mut operand = graph.origin(value, order);
    let mut prologue = Prologue { size, ..Default::default() };
    if let Some(input) = before_upsampling(graph, &operand, size) {
        prologue.upsample = true;
        operand = input;
    }
    if let Some(input) = before_silu(graph, &operand) {
        prologue.silu = true;
        operand = input;
    }
    let mut terms = Vec::new();
    if let Some(normalised) = before_norm(graph, &operand, MOST_AFFINE_TERMS) {
        prologue.norm = normalised.norm;
        terms = normalised.terms;
        operand = normalised.input;
    }

    // A term that is computed at run time has no gaps where the sources are padded. A constant one is given them.
    let are_constant = terms.iter().all(|term| graph.constant(term.values).is_some());
    let is_gapless = |sources: &[Operand]| {
        sources.iter().rev().skip(1).all(|source| source.order.channels() == padded(source.order.channels()))
    };
    let concatenated = before_concat(graph, &operand).filter(|sources| are_constant || is_gapless(sources));
    let sources = concatenated.unwrap_or_else(|| vec![operand]);
    let counts: Vec<usize> = sources.iter().map(|source| source.order.channels()).collect();
    for AffineTerm { kind, values } in terms {
        prologue.affine.push(AffineTerm { kind, values: matcher.by_channel(values, counts.clone()) });
    }
    prologue.sources = sources.into_iter().map(|source| matcher.id(source)).collect();
    prologue
}

fn before_upsampling(graph: &Graph, operand: &Operand, size: [usize; 2]) -> Option<Operand> {
    let node = graph.made_by(&operand.name, "Resize")?;
    let [channels, height, width] = graph.image_shape(&node.input[0])?;
    // The combinations that take output pixel x from input pixel x / 2, rounded down.
    let repeats_pixels = matches!(
        (text(node, "coordinate_transformation_mode", "half_pixel"), text(node, "nearest_mode", "round_prefer_floor")),
        ("asymmetric", "floor" | "round_prefer_floor")
            | ("half_pixel" | "pytorch_half_pixel", "round_prefer_floor" | "round_prefer_ceil")
    );
    let scales = node.input.get(2).and_then(|scales| graph.elements::<f32>(scales)).unwrap_or_default();
    // To a side of one less than twice, PyTorch's combination gives the same pixels without the last.
    let may_be_odd =
        text(node, "coordinate_transformation_mode", "") == "asymmetric" && text(node, "nearest_mode", "") == "floor";
    let doubles = (size == [2 * height, 2 * width]
        || may_be_odd && size.map(|side| side.div_ceil(2)) == [height, width])
        && graph.image_shape(&operand.name)? == [channels, size[0], size[1]]
        && scales.iter().all(|scale| scale.fract() == 0.0);
    let is_image = operand.order == Order::planar(channels, size[0] * size[1]);
    (text(node, "mode", "nearest") == "nearest" && repeats_pixels && doubles && is_image)
        .then(|| graph.origin(&node.input[0], Order::planar(channels, height * width)))
}

fn before_silu(graph: &Graph, operand: &Operand) -> Option<Operand> {
    let gates_itself =
        |&(value, gate): &(&str, &str)| graph.made_by(gate, "Sigmoid").is_some_and(|sigmoid| sigmoid.input[0] == value);
    let (value, _) = either_way(graph.made_by(&operand.name, "Mul")?).find(gates_itself)?;
    Some(graph.origin(value, operand.order.clone()))
}

/// A norm and the affine terms after it.
struct Normalised<'a> {
    input: Operand,
    /// There is none for a layer norm, which is a step of its own. Its result is then the `input`.
    norm: Option<GroupNorm>,
    terms: Vec<AffineTerm<&'a str>>,
}

fn before_norm<'a>(graph: &Graph<'a>, operand: &Operand, most_terms: usize) -> Option<Normalised<'a>> {
    let Some(node) = graph.made_by(&operand.name, "Mul").or_else(|| graph.made_by(&operand.name, "Add")) else {
        return layer_norm(graph, operand).or_else(|| group_norm(graph, operand));
    };
    let shape = graph.shape(&operand.name).filter(|_| most_terms > 0)?;
    let kind = if node.op_type == "Mul" { TermKind::Scale } else { TermKind::Shift };
    either_way(node).find_map(|(input, values)| {
        if graph.shape(input)? != shape || !operand.order.broadcasts_by_channel(shape, graph.shape(values)?) {
            return None;
        }
        let mut normalised = before_norm(graph, &graph.origin(input, operand.order.clone()), most_terms - 1)?;
        normalised.terms.push(AffineTerm { kind, values });
        Some(normalised)
    })
}

fn layer_norm<'a>(graph: &Graph<'a>, operand: &Operand) -> Option<Normalised<'a>> {
    let LayerNormNodes { normalised, terms, .. } = LayerNormNodes::find(graph, graph.producer(&operand.name)?)?;
    (normalised.order == operand.order).then_some(Normalised { input: normalised, norm: None, terms })
}

/// A `GroupNormalization`, or the `InstanceNormalization` of a map that is reshaped to have a row for each group.
fn group_norm<'a>(graph: &Graph<'a>, operand: &Operand) -> Option<Normalised<'a>> {
    let &[1, rows, ..] = graph.shape(&operand.name)? else { return None };
    let node = graph.producer(&operand.name)?;
    let groups = match node.op_type.as_str() {
        "InstanceNormalization" => rows,
        "GroupNormalization" => int(node, "num_groups", 0) as usize,
        _ => return None,
    };
    let channels = operand.order.channels();
    let [input, scale, bias] = &node.input[..] else { return None };
    let mut terms = Vec::new();
    for (kind, values) in [(TermKind::Scale, scale), (TermKind::Shift, bias)] {
        if graph.constant(values).is_none() || !channels.is_multiple_of(graph.len(values)?) {
            return None;
        }
        let neutral = if kind == TermKind::Scale { 1.0 } else { 0.0 };
        if !graph.elements::<f32>(values).is_some_and(|values| values.iter().all(|&value| value == neutral)) {
            terms.push(AffineTerm { kind, values: values.as_str() });
        }
    }
    (operand.order.is_planar() && channels.is_multiple_of(groups)).then(|| Normalised {
        input: graph.origin(input, operand.order.clone()),
        norm: Some(GroupNorm { groups, epsilon: float(node, "epsilon", 1e-5) }),
        terms,
    })
}

fn before_concat(graph: &Graph, operand: &Operand) -> Option<Vec<Operand>> {
    let node = graph.made_by(&operand.name, "Concat")?;
    let [channels, height, width] = graph.image_shape(&operand.name)?;
    let joins_channels =
        int(node, "axis", 0).rem_euclid(4) == 1 && operand.order == Order::planar(channels, height * width);
    let parts = joins_channels.then_some(&node.input)?.iter();
    parts.map(|part| Some(graph.origin(part, Order::planar(graph.image_shape(part)?[0], height * width)))).collect()
}
