//! A norm, an activation, an upsampling or a 2x2 average whose result no convolution takes in.

use tract_onnx::pb::NodeProto;

use super::graph::{Graph, is, sizes, text};
use super::{Fused, Maps, reading};
use crate::backend::cpu::operand::{Operand, Order};
use crate::backend::cpu::program::Op;
use crate::kernels::padded;

pub fn fuse(graph: &Graph, maps: &mut Maps, node: &NodeProto) -> Option<Fused> {
    // A reshape of such a value is left to tract, so that the value itself is computed only once.
    ["AveragePool", "Resize", "Mul", "Add", "InstanceNormalization", "GroupNormalization"]
        .iter()
        .find(|op| is(node, op))?;
    let output = &node.output[0];
    let (channels, size) = match *graph.shape(output)? {
        [1, channels, height, width] => (channels, [height, width]),
        [1, channels, pixels] if !is(node, "InstanceNormalization") => (channels, [1, pixels]),
        _ => return None,
    };
    let average = is(node, "AveragePool");
    let (input, input_size) = if average { (&node.input[0], halved_input(graph, node, size)?) } else { (output, size) };
    let reading = reading::fuse(graph, maps, input, Order::planar(channels, input_size[0] * input_size[1]), input_size);

    // The result is stored without gaps where the sources are padded.
    let mut counts = reading.sources.iter().rev().skip(1).map(|&map| maps.operands[map].order.channels());
    let does_something = average || reading.norm.is_some() || reading.silu || reading.upsample;
    (does_something && counts.all(|count| count == padded(count))).then(|| Fused {
        name: node.name.clone(),
        op: Op::Resample { reading, average },
        output: Operand::new(output, Order::planar(channels, size[0] * size[1])),
    })
}

/// The height and width of the input, if `node` averages its 2x2 squares.
fn halved_input(graph: &Graph, node: &NodeProto, size: [usize; 2]) -> Option<[usize; 2]> {
    let [_, height, width] = graph.image_shape(&node.input[0])?;
    let is_halving = [sizes(node, "kernel_shape", 0)?, sizes(node, "strides", 1)?] == [[2, 2]; 2]
        && sizes(node, "pads", 0)? == [0; 4]
        && sizes(node, "dilations", 1)? == [1, 1]
        && text(node, "auto_pad", "NOTSET") == "NOTSET";
    (is_halving && size == [height / 2, width / 2]).then_some([height, width])
}
