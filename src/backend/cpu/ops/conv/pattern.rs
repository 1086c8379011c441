//! Finds a convolution or a linear layer, with what is read before it and added after it.

use tract_onnx::pb::NodeProto;

use super::layer::{ConvOp, WeightTraits};
use crate::backend::cpu::graph::{Graph, either_way, float, input, int, is, sizes, text};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::operator::interface::Pattern;
use crate::backend::cpu::operator::matcher::{Match, Matcher};
use crate::backend::cpu::ops::prologue_pattern::match_prologue;
use crate::backend::cpu::weight::{Constant, Form, Weight};
use crate::kernels::{Algorithm, Conv, Filters};

/// A layer before anything is fused with it.
struct BareLayer<'a> {
    input: &'a str,
    input_order: Order,
    input_size: [usize; 2],
    output_order: Order,
    weights: Constant,
    bias: Option<&'a str>,
    /// The input channels are filled in once the prologue's sources are known.
    conv: Conv,
}

impl Pattern for ConvOp {
    fn match_node(matcher: &mut Matcher, node: &NodeProto) -> Option<Match<Self>> {
        let graph = matcher.graph;
        let mut layer = convolution(graph, node).or_else(|| linear(graph, node))?;
        let prologue = match_prologue(matcher, layer.input, layer.input_order, layer.input_size);
        layer.conv.filters.inputs = prologue.sources.iter().map(|&map| matcher.channels(map)).collect();
        let mut op = Self {
            prologue,
            weights: Weight::new(layer.weights, Form::Filters(layer.conv.filters.clone())),
            biases: layer.bias.iter().map(|bias| matcher.by_channel(bias, vec![layer.conv.filters.outputs])).collect(),
            conv: layer.conv,
            residual: None,
            gain: 1.0,
            relu: false,
            traits: WeightTraits::default(),
        };
        let output = match_epilogue(matcher, &mut op, Operand::new(&node.output[0], layer.output_order));
        let name = if node.name.is_empty() { &node.output[0] } else { &node.name };
        Some(Match { name: name.clone(), op, output })
    }
}

/// Takes in the nodes after the layer's `output` for as long as one node alone reads the result, and returns the last
/// one's output. Later layers are matched first, so a sum of two convolutions becomes the residual of the second.
fn match_epilogue(matcher: &mut Matcher, op: &mut ConvOp, mut output: Operand) -> Operand {
    let graph = matcher.graph;
    let mut current = output.clone();
    while let Some(next) = graph.only_reader(&current.name).filter(|next| !matcher.absorbed.contains(&next.output[0])) {
        if let Some(rearranged) = graph.rearranged(&current, next) {
            current = rearranged;
        } else if absorb(matcher, op, &current, next).is_some() {
            matcher.absorbed.insert(next.output[0].clone());
            current = current.renamed(&next.output[0]);
            output = current.clone();
        } else {
            break;
        }
    }
    output
}

/// Makes `node`, which reads `result`, a part of the epilogue if it can be one.
fn absorb(matcher: &mut Matcher, op: &mut ConvOp, result: &Operand, node: &NodeProto) -> Option<()> {
    let graph = matcher.graph;
    let shape = graph.shape(&result.name).filter(|&shape| graph.shape(&node.output[0]) == Some(shape))?;
    if let Some(scaling) = graph.scaling(node) {
        op.gain *= scaling.factor;
        return Some(());
    }
    // The epilogue applies its gain last.
    if !is(node, "Add") || op.gain != 1.0 {
        return None;
    }
    let (_, other) = either_way(node).find(|&(this, _)| this == result.name)?;
    if result.order.broadcasts_by_channel(shape, graph.shape(other)?) {
        op.biases.push(matcher.by_channel(other, vec![result.order.channels()]));
    } else if graph.shape(other)? == shape && op.residual.is_none() {
        op.residual = Some(matcher.input(other, result.order.clone()));
    } else {
        return None;
    }
    Some(())
}

fn convolution<'a>(graph: &Graph<'a>, node: &'a NodeProto) -> Option<BareLayer<'a>> {
    let is_plain = is(node, "Conv")
        && int(node, "group", 1) == 1
        && sizes(node, "dilations", 1)? == [1, 1]
        && text(node, "auto_pad", "NOTSET") == "NOTSET";
    if !is_plain {
        return None;
    }
    let weights = input(node, 1)?;
    let bias = input(node, 2);
    let &[outputs, inputs, kernel_height, kernel_width] = graph.shape(weights)? else { return None };
    let [top, left, ..] = sizes::<4>(node, "pads", 0)?;
    let pad = ZeroPad::find(graph, &node.input[0]).unwrap_or(ZeroPad { input: &node.input[0], top: 0, left: 0 });
    let [channels, height, width] = graph.image_shape(pad.input)?;
    let [_, output_height, output_width] = graph.image_shape(&node.output[0])?;
    let stride = sizes(node, "strides", 1)?;
    if channels != inputs || stride.contains(&0) || bias.is_some_and(|bias| graph.shape(bias) != Some(&[outputs])) {
        return None;
    }
    let kernel = [kernel_height, kernel_width];
    let size = [output_height, output_width];
    let algorithm = Algorithm::choose(kernel, stride, size, outputs * inputs * kernel_height * kernel_width);
    let filters = Filters::new(Vec::new(), outputs, kernel, false, algorithm);
    Some(BareLayer {
        input: pad.input,
        input_order: Order::planar(channels, height * width),
        input_size: [height, width],
        output_order: Order::planar(outputs, output_height * output_width),
        weights: graph.constant(weights)?,
        bias,
        conv: Conv { filters, stride, padding: [top + pad.top, left + pad.left], size },
    })
}

/// A `Pad` that adds zeros around an image. Those below and to the right follow from the convolution's output size.
struct ZeroPad<'a> {
    input: &'a str,
    top: usize,
    left: usize,
}

impl<'a> ZeroPad<'a> {
    fn find(graph: &Graph<'a>, value: &str) -> Option<Self> {
        let node = graph.made_by(value, "Pad")?;
        let &[0, 0, top @ (0..), left @ (0..), 0, 0, (0..), (0..)] = graph.elements::<i64>(input(node, 1)?)? else {
            return None;
        };
        let adds_zeros = text(node, "mode", "constant") == "constant"
            && input(node, 2).is_none_or(|fill| graph.elements::<f32>(fill) == Some(&[0.0]));
        let names_axes = input(node, 3).is_some();
        (adds_zeros && !names_axes).then(|| Self { input: &node.input[0], top: top as usize, left: left as usize })
    }
}

fn linear<'a>(graph: &Graph<'a>, node: &'a NodeProto) -> Option<BareLayer<'a>> {
    let is_plain_gemm = is(node, "Gemm")
        && int(node, "transA", 0) == 0
        && float(node, "alpha", 1.0) == 1.0
        && float(node, "beta", 1.0) == 1.0;
    if !is_plain_gemm && !is(node, "MatMul") {
        return None;
    }
    let mut weights = input(node, 1)?;
    let mut transposed = int(node, "transB", 0) == 0;
    if let Some(transpose) = graph.producer(weights).filter(|node| graph.permutation(node) == Some(vec![1, 0])) {
        weights = &transpose.input[0];
        transposed = !transposed;
    }
    let &[rows, columns] = graph.shape(weights)? else { return None };
    let inputs = if transposed { rows } else { columns };
    let outputs = if transposed { columns } else { rows };
    let tokens = graph.shape(&node.input[0])?.strip_suffix(&[inputs])?.iter().product();
    let output_order = Order::tokens(outputs, tokens);
    let bias = input(node, 2);
    if let Some(bias) = bias
        && !output_order.broadcasts_by_channel(graph.shape(&node.output[0])?, graph.shape(bias)?)
    {
        return None;
    }
    let filters = Filters::new(Vec::new(), outputs, [1, 1], transposed, Algorithm::Direct);
    Some(BareLayer {
        input: &node.input[0],
        input_order: Order::tokens(inputs, tokens),
        input_size: [1, tokens],
        output_order,
        weights: graph.constant(weights)?,
        bias,
        conv: Conv { filters, stride: [1, 1], padding: [0, 0], size: [1, tokens] },
    })
}
