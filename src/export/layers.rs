//! PyTorch's layers as ONNX nodes. `name` is the layer's name in the checkpoint.

use anyhow::{Result, ensure};

use super::builder::{Builder, Value};
use crate::bundle::onnx::Attribute::{Float, Int, Ints, Text};

/// A `[batch, channels, height, width]` value, or a `[batch, tokens, channels]` one.
#[derive(Clone)]
pub struct Map {
    pub value: Value,
    pub channels: usize,
}

impl Map {
    pub fn with(&self, value: Value) -> Self {
        Self { value, channels: self.channels }
    }
}

impl Builder<'_> {
    /// A convolution that keeps the size.
    pub fn conv(&mut self, name: &str, input: &Map, channels: usize, kernel: usize) -> Result<Map> {
        self.strided_conv(name, input, channels, kernel, 1, [kernel as i64 / 2; 2])
    }

    /// `padding` is the zeros before and after each axis.
    pub fn strided_conv(
        &mut self,
        name: &str,
        input: &Map,
        channels: usize,
        kernel: usize,
        stride: i64,
        padding: [i64; 2],
    ) -> Result<Map> {
        self.enter(name);
        let weight = self.weight(&format!("{name}.weight"), &[channels, input.channels, kernel, kernel])?;
        let bias = self.bias(name, channels)?;
        let pads = [padding[0], padding[0], padding[1], padding[1]];
        let attributes =
            [("kernel_shape", Ints(&[kernel as i64; 2])), ("strides", Ints(&[stride; 2])), ("pads", Ints(&pads))];
        Ok(Map {
            value: self.op(
                "Conv",
                &[&input.value, &weight, bias.as_deref().unwrap_or_default()][..2 + usize::from(bias.is_some())],
                &attributes,
            ),
            channels,
        })
    }

    /// A layer's bias, unless it is one of those that have none.
    pub fn bias(&mut self, name: &str, channels: usize) -> Result<Option<Value>> {
        (!std::mem::take(&mut self.is_unbiased)).then(|| self.weight(&format!("{name}.bias"), &[channels])).transpose()
    }

    /// A linear layer on a `[batch, inputs]` value.
    pub fn linear(&mut self, name: &str, input: &str, inputs: usize, outputs: usize) -> Result<Value> {
        self.enter(name);
        let weight = self.weight(&format!("{name}.weight"), &[outputs, inputs])?;
        let bias = self.weight(&format!("{name}.bias"), &[outputs])?;
        Ok(self.op("Gemm", &[input, &weight, &bias], &[("transB", Int(1))]))
    }

    /// Opset 17 has no group norm; this is the form that runtimes recognise as one.
    pub fn group_norm(&mut self, name: &str, input: &Map, groups: usize, epsilon: f32) -> Result<Map> {
        let channels = input.channels;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            "norm_num_groups is {groups}, which does not divide the {channels} channels of {name}"
        );
        self.enter(name);
        let weight = self.weight(&format!("{name}.weight"), &[channels, 1, 1])?;
        let bias = self.weight(&format!("{name}.bias"), &[channels, 1, 1])?;
        let grouped = self.reshape(&input.value, &[0, groups as i64, -1]);
        let (ones, zeros) = (self.floats(&[groups], &vec![1.0; groups]), self.floats(&[groups], &vec![0.0; groups]));
        let normal = self.op("InstanceNormalization", &[&grouped, &ones, &zeros], &[("epsilon", Float(epsilon))]);
        let normal = self.reshape_like(&normal, &input.value);
        let scaled = self.op("Mul", &[&normal, &weight], &[]);
        Ok(input.with(self.op("Add", &[&scaled, &bias], &[])))
    }

    pub fn silu(&mut self, input: &str) -> Value {
        let gate = self.op("Sigmoid", &[input], &[]);
        self.op("Mul", &[input, &gate], &[])
    }

    /// Doubles the size by repeating pixels.
    pub fn upsample(&mut self, input: &Map) -> Map {
        let scales = self.floats(&[4], &[1.0, 1.0, 2.0, 2.0]);
        let attributes = [
            ("mode", Text("nearest")),
            ("coordinate_transformation_mode", Text("asymmetric")),
            ("nearest_mode", Text("floor")),
        ];
        input.with(self.op("Resize", &[&input.value, "", &scales], &attributes))
    }

    /// Halves the size by averaging.
    pub fn average_pool(&mut self, input: &Map) -> Map {
        input.with(self.op(
            "AveragePool",
            &[&input.value],
            &[("kernel_shape", Ints(&[2, 2])), ("strides", Ints(&[2, 2]))],
        ))
    }

    pub fn concat(&mut self, first: &Map, second: &Map) -> Map {
        let value = self.op("Concat", &[&first.value, &second.value], &[("axis", Int(1))]);
        Map { value, channels: first.channels + second.channels }
    }

    /// `(branch + skip) / divisor`.
    pub fn residual(&mut self, branch: &Map, skip: &Map, divisor: f32) -> Map {
        let sum = self.op("Add", &[&branch.value, &skip.value], &[]);
        branch.with(if divisor == 1.0 { sum } else { self.with_scalar("Div", &sum, divisor) })
    }

    /// Scaled dot-product attention between the pixels of three maps of one shape.
    pub fn attend(&mut self, [query, key, value]: [&Map; 3], head_size: usize) -> Map {
        let by_head = [0, (query.channels / head_size) as i64, head_size as i64, -1];
        // Scaling the queries, not the scores, keeps the scores within fp16's range.
        let scaled = self.with_scalar("Mul", &query.value, 1.0 / (head_size as f32).sqrt());
        let [queries, keys, values] = [&scaled, &key.value, &value.value].map(|map| self.reshape(map, &by_head));
        let [queries, values] = [queries, values].map(|map| self.transpose(&map, &[0, 1, 3, 2]));
        let scores = self.op("MatMul", &[&queries, &keys], &[]);
        let weights = self.op("Softmax", &[&scores], &[("axis", Int(-1))]);
        let mixed = self.op("MatMul", &[&weights, &values], &[]);
        let mixed = self.transpose(&mixed, &[0, 1, 3, 2]);
        query.with(self.reshape_like(&mixed, &query.value))
    }
}
