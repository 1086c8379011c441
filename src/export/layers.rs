//! PyTorch's layers as ONNX nodes. Each takes its weights from the builder's prefix.

use anyhow::{Result, ensure};

use super::builder::{Builder, Value};
use crate::bundle::onnx::Attribute::{self, Float, Int, Ints, Text};

/// The attributes of a `Resize` that does what PyTorch's `nearest` does.
const REPEAT_PIXELS: [(&str, Attribute); 3] = [
    ("mode", Text("nearest")),
    ("coordinate_transformation_mode", Text("asymmetric")),
    ("nearest_mode", Text("floor")),
];

/// A `[batch, channels, height, width]`, `[batch, tokens, channels]` or `[batch, channels]` value.
#[derive(Clone)]
pub struct Activation {
    pub value: Value,
    pub channels: usize,
}

impl Activation {
    pub fn new(value: impl Into<Value>, channels: usize) -> Self {
        Self { value: value.into(), channels }
    }

    /// Another value with as many channels.
    pub fn with(&self, value: Value) -> Self {
        Self { value, channels: self.channels }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Bias {
    Learned,
    None,
}

#[derive(Clone, Copy)]
pub struct Conv2d {
    pub channels: usize,
    pub kernel: usize,
    pub stride: i64,
    /// The zeros above and to the left, and those below and to the right.
    pub pad_before: i64,
    pub pad_after: i64,
    pub bias: Bias,
}

impl Conv2d {
    /// One that keeps the size, and has a bias.
    pub fn same(channels: usize, kernel: usize) -> Self {
        let padding = kernel as i64 / 2;
        Self { channels, kernel, stride: 1, pad_before: padding, pad_after: padding, bias: Bias::Learned }
    }
}

#[derive(Clone, Copy)]
pub struct GroupNorm {
    pub groups: usize,
    pub epsilon: f32,
}

/// The shape that PyTorch gives a tensor of our graphs, where a norm's vectors broadcast over an image and
/// attention's projections are convolutions.
pub fn checkpoint_shape(name: &str, shape: &[usize]) -> Vec<usize> {
    match *shape {
        [channels, 1, 1] => vec![channels],
        [outputs, inputs, 1, 1] if name.contains(".to_") => vec![outputs, inputs],
        [1, width] if name == "time_proj.weight" => vec![width],
        _ => shape.into(),
    }
}

impl Builder<'_> {
    fn bias(&mut self, bias: Bias, channels: usize) -> Result<Option<Value>> {
        (bias == Bias::Learned).then(|| self.weight("bias", &[channels])).transpose()
    }

    pub fn conv(&mut self, input: &Activation, conv: Conv2d) -> Result<Activation> {
        let weight = self.weight("weight", &[conv.channels, input.channels, conv.kernel, conv.kernel])?;
        let bias = self.bias(conv.bias, conv.channels)?;
        let mut inputs = vec![input.value.as_str(), &weight];
        inputs.extend(bias.as_deref());
        let attributes = [
            ("kernel_shape", Ints(&[conv.kernel as i64; 2])),
            ("strides", Ints(&[conv.stride; 2])),
            ("pads", Ints(&[conv.pad_before, conv.pad_before, conv.pad_after, conv.pad_after])),
        ];
        Ok(Activation::new(self.op("Conv", &inputs, &attributes), conv.channels))
    }

    /// A linear layer on a `[batch, channels]` value.
    pub fn linear(&mut self, input: &Activation, channels: usize) -> Result<Activation> {
        let weight = self.weight("weight", &[channels, input.channels])?;
        let bias = self.weight("bias", &[channels])?;
        Ok(Activation::new(self.op("Gemm", &[&input.value, &weight, &bias], &[("transB", Int(1))]), channels))
    }

    /// A linear layer on the last axis of a value, such as `[batch, tokens, channels]`. Its weights keep the checkpoint's order.
    pub fn token_linear(&mut self, input: &Activation, channels: usize, bias: Bias) -> Result<Activation> {
        let weight = self.weight("weight", &[channels, input.channels])?;
        let weight = self.transpose(&weight, &[1, 0]);
        let mut output = self.op("MatMul", &[&input.value, &weight], &[]);
        if let Some(bias) = self.bias(bias, channels)? {
            output = self.op("Add", &[&output, &bias], &[]);
        }
        Ok(Activation::new(output, channels))
    }

    /// Opset 17 has no group norm; this is the form that runtimes recognise as one.
    pub fn group_norm(&mut self, input: &Activation, norm: GroupNorm) -> Result<Activation> {
        let GroupNorm { groups, epsilon } = norm;
        let channels = input.channels;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            "norm_num_groups is {groups}, which does not divide the {channels} channels of {}",
            self.prefix()
        );
        let weight = self.weight("weight", &[channels, 1, 1])?;
        let bias = self.weight("bias", &[channels, 1, 1])?;
        let grouped = self.reshape(&input.value, &[0, groups as i64, -1]);
        let ones = self.floats(&[groups], &vec![1.0; groups]);
        let zeros = self.floats(&[groups], &vec![0.0; groups]);
        let normal = self.op("InstanceNormalization", &[&grouped, &ones, &zeros], &[("epsilon", Float(epsilon))]);
        let normal = self.reshape_like(&normal, &input.value);
        let scaled = self.op("Mul", &[&normal, &weight], &[]);
        Ok(input.with(self.op("Add", &[&scaled, &bias], &[])))
    }

    pub fn layer_norm(&mut self, input: &Activation, epsilon: f32) -> Result<Activation> {
        let weight = self.weight("weight", &[input.channels])?;
        let bias = self.weight("bias", &[input.channels])?;
        Ok(input.with(self.op("LayerNormalization", &[&input.value, &weight, &bias], &[("epsilon", Float(epsilon))])))
    }

    pub fn relu(&mut self, input: &Activation) -> Activation {
        input.with(self.op("Relu", &[&input.value], &[]))
    }

    pub fn silu(&mut self, input: &Activation) -> Activation {
        let gate = self.op("Sigmoid", &[&input.value], &[]);
        input.with(self.op("Mul", &[&input.value, &gate], &[]))
    }

    /// Opset 17 has no GELU; this is the form that runtimes recognise as one.
    pub fn gelu(&mut self, input: &Activation) -> Activation {
        let scaled = self.with_scalar("Div", &input.value, std::f32::consts::SQRT_2);
        let erf = self.op("Erf", &[&scaled], &[]);
        let gate = self.with_scalar("Add", &erf, 1.0);
        let product = self.op("Mul", &[&input.value, &gate], &[]);
        input.with(self.with_scalar("Mul", &product, 0.5))
    }

    /// Doubles the size by repeating pixels.
    pub fn upsample(&mut self, input: &Activation) -> Activation {
        let scales = self.floats(&[4], &[1.0, 1.0, 2.0, 2.0]);
        input.with(self.op("Resize", &[&input.value, "", &scales], &REPEAT_PIXELS))
    }

    /// Repeats pixels up to the size of `like`, which is twice the input's or one less.
    pub fn upsample_like(&mut self, input: &Activation, like: &Activation) -> Activation {
        let mut axes_of = |image: &Activation, axes: &[i64]| {
            let shape = self.op("Shape", &[&image.value], &[]);
            let axes = self.ints(axes);
            self.op("Gather", &[&shape, &axes], &[])
        };
        let leading = axes_of(input, &[0, 1]);
        let size = axes_of(like, &[2, 3]);
        let shape = self.op("Concat", &[&leading, &size], &[("axis", Int(0))]);
        input.with(self.op("Resize", &[&input.value, "", "", &shape], &REPEAT_PIXELS))
    }

    /// Halves the size by averaging.
    pub fn average_pool(&mut self, input: &Activation) -> Activation {
        let attributes = [("kernel_shape", Ints(&[2, 2])), ("strides", Ints(&[2, 2]))];
        input.with(self.op("AveragePool", &[&input.value], &attributes))
    }

    /// Joins two images, or two vectors, along their channels.
    pub fn concat(&mut self, first: &Activation, second: &Activation) -> Activation {
        let value = self.op("Concat", &[&first.value, &second.value], &[("axis", Int(1))]);
        Activation::new(value, first.channels + second.channels)
    }

    pub fn add(&mut self, left: &Activation, right: &Activation) -> Activation {
        left.with(self.op("Add", &[&left.value, &right.value], &[]))
    }

    /// Adds no node for a divisor of 1.
    pub fn divide(&mut self, input: Activation, divisor: f32) -> Activation {
        if divisor == 1.0 { input } else { input.with(self.with_scalar("Div", &input.value, divisor)) }
    }
}
