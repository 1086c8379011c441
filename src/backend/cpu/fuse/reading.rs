//! Concat → group norm → affine → SiLU → upsample, matched backwards from what reads it.

use super::Maps;
use super::graph::{Graph, either_way, float, int, text};
use super::layer_norm::LayerNorm;
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::{Affine, ByChannel, Form, Norm, Reading, Weight};
use crate::kernels::padded;

/// More than an exporter puts after one norm. It bounds the search, which tries both operands.
const MOST_AFFINE_MAPS: usize = 4;

/// As much as can be folded into reading `value`, whose height and width are `size`.
pub fn fuse(graph: &Graph, maps: &mut Maps, value: &str, order: Order, size: [usize; 2]) -> Reading {
    let mut operand = graph.origin(value, order);
    let mut reading = Reading { size, ..Default::default() };
    if let Some(source) = before_upsampling(graph, &operand, size) {
        (reading.upsample, operand) = (true, source);
    }
    if let Some(source) = before_silu(graph, &operand) {
        (reading.silu, operand) = (true, source);
    }
    let normed = before_norm(graph, &operand, MOST_AFFINE_MAPS);
    let source = normed.as_ref().map_or(operand, |normed| normed.source.clone());
    let sources = before_concat(graph, &source).unwrap_or_else(|| vec![source.clone()]);
    let counts = |sources: &[Operand]| sources.iter().map(|source| source.order.channels()).collect::<Vec<_>>();

    // A vector that is computed at run time has no gaps where the sources are padded.
    let terms = normed.iter().flat_map(|normed| &normed.terms);
    let is_gapless = counts(&sources).iter().rev().skip(1).all(|&count| count == padded(count));
    let sources = if is_gapless || terms.clone().all(|(_, values)| graph.constant(values).is_some()) {
        sources
    } else {
        vec![source]
    };
    reading.affine = terms
        .map(|&(scales, values)| Affine { scales, values: by_channel(graph, maps, values, counts(&sources)) })
        .collect();
    reading.norm = normed.and_then(|normed| normed.norm);
    reading.sources = sources.into_iter().map(|source| maps.id(source)).collect();
    reading
}

/// A value with an element for each channel of sources with these counts.
pub fn by_channel(graph: &Graph, maps: &mut Maps, values: &str, counts: Vec<usize>) -> ByChannel {
    match graph.constant(values) {
        Some(constant) => ByChannel::Weight(Weight::new(constant, Form::Channels(counts))),
        None => ByChannel::Map(maps.id(graph.origin(values, Order::planar(counts.iter().sum(), 1)))),
    }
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
    let doubles = size == [2 * height, 2 * width]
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

struct Normed<'a> {
    source: Operand,
    /// A layer norm is a step of its own, whose result is the source.
    norm: Option<Norm>,
    /// What follows the norm: whether it multiplies, and the name of its values.
    terms: Vec<(bool, &'a str)>,
}

fn before_norm<'a>(graph: &Graph<'a>, operand: &Operand, depth: usize) -> Option<Normed<'a>> {
    let Some(node) = graph.made_by(&operand.name, "Mul").or_else(|| graph.made_by(&operand.name, "Add")) else {
        return norm_itself(graph, operand);
    };
    let shape = graph.shape(&operand.name).filter(|_| depth > 0)?;
    either_way(node).find_map(|(value, values)| {
        let fits = graph.shape(value)? == shape && operand.order.broadcasts_by_channel(shape, graph.shape(values)?);
        let mut normed = before_norm(graph, &graph.origin(fits.then_some(value)?, operand.order.clone()), depth - 1)?;
        normed.terms.push((node.op_type == "Mul", values));
        Some(normed)
    })
}

fn norm_itself<'a>(graph: &Graph<'a>, operand: &Operand) -> Option<Normed<'a>> {
    if let Some(LayerNorm { normal, terms, .. }) = LayerNorm::find(graph, graph.producer(&operand.name)?) {
        return (normal.order == operand.order).then_some(Normed { source: normal, norm: None, terms });
    }
    let (&[1, rows, ..], channels) = (graph.shape(&operand.name)?, operand.order.channels()) else { return None };
    let (node, groups) = match graph.made_by(&operand.name, "InstanceNormalization") {
        Some(node) => (node, rows),
        None => graph
            .made_by(&operand.name, "GroupNormalization")
            .map(|node| (node, int(node, "num_groups", 0) as usize))?,
    };
    let [source, scale, bias] = &node.input[..] else { return None };
    let mut terms = Vec::new();
    for (scales, values, neutral) in [(true, scale, 1.0), (false, bias, 0.0)] {
        graph
            .constant(values)
            .filter(|_| channels.is_multiple_of(graph.shape(values).map_or(0, |shape| shape.iter().product())))?;
        if !graph.elements::<f32>(values).is_some_and(|values| values.iter().all(|&value| value == neutral)) {
            terms.push((scales, values.as_str()));
        }
    }
    (operand.order.is_planar() && channels.is_multiple_of(groups)).then(|| Normed {
        source: graph.origin(source, operand.order.clone()),
        norm: Some(Norm { groups, epsilon: float(node, "epsilon", 1e-5) }),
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
