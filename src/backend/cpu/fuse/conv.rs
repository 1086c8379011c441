//! A convolution or a linear layer, with what is read before it and added after it.

use std::collections::HashSet;

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, either_way, float, input, int, is, sizes, text};
use super::{Fused, Maps, reading};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::{Constant, ConvOp, Form, Op, Weight};
use crate::kernels::{Algorithm, Conv, Filters};

/// A layer before anything is fused with it.
struct Layer<'a> {
    input: &'a str,
    input_order: Order,
    input_size: [usize; 2],
    output_order: Order,
    weights: Constant,
    bias: Option<&'a str>,
    /// The input channels are filled in once the sources are known.
    conv: Conv,
}

/// `absorbed` holds the results of the nodes that are already in some layer's epilogue.
pub fn fuse(graph: &Graph, maps: &mut Maps, node: &NodeProto, absorbed: &mut HashSet<String>) -> Option<Fused> {
    let mut layer = convolution(graph, node).or_else(|| linear(graph, node))?;
    let reading = reading::fuse(graph, maps, layer.input, layer.input_order, layer.input_size);
    layer.conv.filters.inputs = reading.sources.iter().map(|&map| maps.operands[map].order.channels()).collect();
    let outputs = layer.conv.filters.outputs;
    let mut op = ConvOp {
        reading,
        weights: Weight::new(layer.weights, Form::Filters(layer.conv.filters.clone())),
        biases: layer.bias.iter().map(|bias| reading::by_channel(graph, maps, bias, vec![outputs])).collect(),
        conv: layer.conv,
        residual: None,
        gain: 1.0,
        is_sensitive: false,
    };

    // Follow the result for as long as one node alone reads it.
    let mut output = Operand::new(&node.output[0], layer.output_order);
    let mut current = output.clone();
    while let Some(next) = graph.only_reader(&current.name).filter(|next| !absorbed.contains(&next.output[0])) {
        if let Some(rearranged) = graph.rearranged(&current, next) {
            current = rearranged;
        } else if absorb(graph, maps, &mut op, &current, next).is_some() {
            absorbed.insert(next.output[0].clone());
            current = current.renamed(&next.output[0]);
            output = current.clone();
        } else {
            break;
        }
    }
    let name = if node.name.is_empty() { &node.output[0] } else { &node.name };
    Some(Fused { name: name.clone(), op: Op::Conv(Box::new(op)), output })
}

/// Makes `node`, which reads `result`, a part of the epilogue.
fn absorb(graph: &Graph, maps: &mut Maps, op: &mut ConvOp, result: &Operand, node: &NodeProto) -> Option<()> {
    let shape = graph.shape(&result.name).filter(|&shape| graph.shape(&node.output[0]) == Some(shape))?;
    if let Some((_, factor)) = graph.scaling(node) {
        op.gain *= factor;
        return Some(());
    }
    let (_, other) =
        either_way(node).find(|&(this, _)| this == result.name).filter(|_| is(node, "Add") && op.gain == 1.0)?;
    if result.order.broadcasts_by_channel(shape, graph.shape(other)?) {
        op.biases.push(reading::by_channel(graph, maps, other, vec![result.order.channels()]));
    } else if graph.shape(other)? == shape && op.residual.is_none() {
        op.residual = Some(maps.id(graph.origin(other, result.order.clone())));
    } else {
        return None;
    }
    Some(())
}

fn convolution<'a>(graph: &Graph<'a>, node: &'a NodeProto) -> Option<Layer<'a>> {
    let is_plain = is(node, "Conv")
        && int(node, "group", 1) == 1
        && sizes(node, "dilations", 1)? == [1, 1]
        && text(node, "auto_pad", "NOTSET") == "NOTSET";
    let (weights, bias) = (input(node, 1).filter(|_| is_plain)?, input(node, 2));
    let &[outputs, inputs, kernel_height, kernel_width] = graph.shape(weights)? else { return None };
    let [top, left, ..] = sizes::<4>(node, "pads", 0)?;
    let (source, [more_top, more_left]) = before_padding(graph, &node.input[0]).unwrap_or((&node.input[0], [0, 0]));
    let ([channels, height, width], [_, output_height, output_width]) =
        (graph.image_shape(source)?, graph.image_shape(&node.output[0])?);
    let (kernel, stride, size) =
        ([kernel_height, kernel_width], sizes(node, "strides", 1)?, [output_height, output_width]);
    let algorithm = Algorithm::choose(kernel, stride, size, outputs * inputs * kernel_height * kernel_width);
    let filters = Filters::new(Vec::new(), outputs, kernel, false, algorithm);
    (channels == inputs && !stride.contains(&0) && bias.is_none_or(|bias| graph.shape(bias) == Some(&[outputs])))
        .then_some(Layer {
            input: source,
            input_order: Order::planar(channels, height * width),
            input_size: [height, width],
            output_order: Order::planar(outputs, output_height * output_width),
            weights: graph.constant(weights)?,
            bias,
            conv: Conv { filters, stride, padding: [top + more_top, left + more_left], size },
        })
}

/// The input of a `Pad` that adds zeros around an image, and how many it adds above and to the left.
fn before_padding<'a>(graph: &Graph<'a>, value: &str) -> Option<(&'a str, [usize; 2])> {
    let node = graph.made_by(value, "Pad")?;
    let &[0, 0, top @ (0..), left @ (0..), 0, 0, (0..), (0..)] = graph.elements::<i64>(input(node, 1)?)? else {
        return None;
    };
    let adds_zeros = text(node, "mode", "constant") == "constant"
        && input(node, 2).is_none_or(|fill| graph.elements::<f32>(fill) == Some(&[0.0]));
    (adds_zeros && input(node, 3).is_none()).then_some((&node.input[0], [top as usize, left as usize]))
}

fn linear<'a>(graph: &Graph<'a>, node: &'a NodeProto) -> Option<Layer<'a>> {
    let is_gemm = is(node, "Gemm")
        && int(node, "transA", 0) == 0
        && [float(node, "alpha", 1.0), float(node, "beta", 1.0)] == [1.0; 2];
    let (mut weights, bias) = (input(node, 1).filter(|_| is_gemm || is(node, "MatMul"))?, input(node, 2));
    let mut transposed = int(node, "transB", 0) == 0;
    if let Some(transpose) =
        graph.made_by(weights, "Transpose").filter(|node| graph.permutation(node) == Some(vec![1, 0]))
    {
        (weights, transposed) = (&transpose.input[0], !transposed);
    }
    let &[rows, columns] = graph.shape(weights)? else { return None };
    let (inputs, outputs) = if transposed { (rows, columns) } else { (columns, rows) };
    let tokens = graph.shape(&node.input[0])?.strip_suffix(&[inputs])?.iter().product();
    let output_order = Order::tokens(outputs, tokens);
    if let Some(bias) = bias {
        output_order.broadcasts_by_channel(graph.shape(&node.output[0])?, graph.shape(bias)?).then_some(())?;
    }
    let filters = Filters::new(Vec::new(), outputs, [1, 1], transposed, Algorithm::Direct);
    Some(Layer {
        input: &node.input[0],
        input_order: Order::tokens(inputs, tokens),
        input_size: [1, tokens],
        output_order,
        weights: graph.constant(weights)?,
        bias,
        conv: Conv { filters, stride: [1, 1], padding: [0, 0], size: [1, tokens] },
    })
}
