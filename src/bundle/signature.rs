//! A component's ports at one size, and the values that are passed through them by name.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use tract_onnx::pb::GraphProto;
use tract_onnx::prelude::TVec;

use super::onnx;
use super::ports::{Dim, ElementType, Port, Ports, Sizes};

/// The most values in a port, and in all the outputs, for one image: a gigabyte of them.
const MOST_VALUES: usize = 1 << 28;

/// A port whose sizes are all known.
#[derive(Clone, Debug, PartialEq)]
pub struct TensorSpec {
    pub name: String,
    pub element_type: ElementType,
    /// For one image.
    pub shape: Vec<usize>,
    /// Whether each image of a batch has its own. The other inputs are shared by the batch.
    pub is_batched: bool,
}

/// A network's inputs, and those of its outputs that are wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub inputs: Vec<TensorSpec>,
    pub outputs: Vec<TensorSpec>,
}

/// The values of an input, for one image or for several in turn.
#[derive(Clone, Debug, PartialEq)]
pub enum Values<'a> {
    F32(Cow<'a, [f32]>),
    I64(Cow<'a, [i64]>),
}

#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub name: Cow<'a, str>,
    pub values: Values<'a>,
}

/// Where an output goes, for all the images of a batch.
pub struct Output<'a> {
    pub name: &'a str,
    pub values: &'a mut [f32],
}

/// Inputs that have been checked against a signature, and put in its order.
pub struct Batch<'a> {
    pub inputs: TVec<Values<'a>>,
    /// The number of images.
    pub count: usize,
}

impl Values<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::I64(values) => values.len(),
        }
    }

    pub fn slice(&self, range: std::ops::Range<usize>) -> Values<'_> {
        match self {
            Self::F32(values) => Values::F32(values[range].into()),
            Self::I64(values) => Values::I64(values[range].into()),
        }
    }

    pub fn borrowed(&self) -> Values<'_> {
        self.slice(0..self.len())
    }

    /// Integers are converted, which is exact up to 2^24.
    pub fn to_floats(&self) -> Cow<'_, [f32]> {
        match self {
            Self::F32(values) => Cow::Borrowed(values),
            Self::I64(values) => values.iter().map(|&value| value as f32).collect(),
        }
    }

    /// Copies the values to `copy`, into the memory that it has if that is of the same type.
    pub fn copy_to(&self, copy: &mut Values<'static>) {
        match (self, copy) {
            (Self::F32(values), Values::F32(copy)) => values[..].clone_into(copy.to_mut()),
            (Self::I64(values), Values::I64(copy)) => values[..].clone_into(copy.to_mut()),
            (Self::F32(values), copy) => *copy = Values::F32(values.to_vec().into()),
            (Self::I64(values), copy) => *copy = Values::I64(values.to_vec().into()),
        }
    }
}

impl Default for Values<'_> {
    fn default() -> Self {
        Self::F32(Cow::default())
    }
}

impl<'a> Input<'a> {
    pub fn floats(name: impl Into<Cow<'a, str>>, values: impl Into<Cow<'a, [f32]>>) -> Self {
        Self { name: name.into(), values: Values::F32(values.into()) }
    }

    pub fn integers(name: impl Into<Cow<'a, str>>, values: impl Into<Cow<'a, [i64]>>) -> Self {
        Self { name: name.into(), values: Values::I64(values.into()) }
    }

    pub fn borrowed(&self) -> Input<'_> {
        Input { name: Cow::Borrowed(&self.name), values: self.values.borrowed() }
    }
}

impl TensorSpec {
    fn new(port: &Port, sizes: &Sizes, is_batched: bool) -> Result<Self> {
        let name = &port.name;
        let size_of = |dim: &Dim| match dim {
            Dim::Fixed(size) => Ok(*size),
            Dim::Free(axis) => {
                sizes.get(axis.as_str()).copied().with_context(|| format!("`{name}` has the unknown size `{axis}`"))
            }
        };
        let shape: Vec<usize> = port.shape.iter().map(size_of).collect::<Result<_>>()?;
        let len = shape.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        ensure!(
            (1..=MOST_VALUES).contains(&len),
            "`{name}` has the shape {shape:?}, but must have 1 to {MOST_VALUES} values"
        );
        Ok(Self { name: name.clone(), element_type: port.element_type, shape, is_batched })
    }

    /// The number of values for one image.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The shape of a batch of `count` images.
    pub fn batch_shape(&self, count: usize) -> Vec<usize> {
        [&[count], &self.shape[..]].concat()
    }
}

impl Signature {
    pub fn new(ports: &Ports, sizes: &Sizes) -> Result<Self> {
        // A text encoder has nothing but a request's inputs, so those are what a batch of it consists of.
        let batch_scope = ports.inputs.iter().map(|input| input.scope).max().context("it has no input")?;
        ensure!(!ports.outputs.is_empty(), "it has no output");
        let inputs = ports.inputs.iter().map(|input| TensorSpec::new(&input.port, sizes, input.scope == batch_scope));
        let outputs = ports.outputs.iter().map(|output| TensorSpec::new(output, sizes, true));
        let signature = Self { inputs: inputs.collect::<Result<_>>()?, outputs: outputs.collect::<Result<_>>()? };
        let output_len = signature.outputs.iter().map(TensorSpec::len).fold(0, usize::saturating_add);
        ensure!(output_len <= MOST_VALUES, "its outputs have {output_len} values, but may have {MOST_VALUES}");
        Ok(signature)
    }

    pub fn batched_inputs(&self) -> impl Iterator<Item = &TensorSpec> {
        self.inputs.iter().filter(|input| input.is_batched)
    }

    pub fn input(&self, name: &str) -> Result<&TensorSpec> {
        let found = self.inputs.iter().find(|input| input.name == name);
        found.with_context(|| format!("the network has no input `{name}`; it takes {}", self.describe_inputs()))
    }

    /// An output's place among [`Self::outputs`].
    pub fn output_index(&self, name: &str) -> Result<usize> {
        let found = self.outputs.iter().position(|output| output.name == name);
        found.with_context(|| format!("the network has no output `{name}`"))
    }

    pub fn output(&self, name: &str) -> Result<&TensorSpec> {
        Ok(&self.outputs[self.output_index(name)?])
    }

    pub fn describe_inputs(&self) -> String {
        let describe = |input: &TensorSpec| format!("`{}` ({} {:?})", input.name, input.element_type, input.shape);
        self.inputs.iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// Finds each input by its name. Each must hold a value for every image, or one for all.
    pub fn arrange<'a>(&self, given: &'a [Input]) -> Result<Batch<'a>> {
        for input in given {
            self.input(&input.name)?;
        }
        let mut batch = Batch { inputs: TVec::new(), count: 1 };
        for spec in &self.inputs {
            let name = &spec.name;
            let Some(Input { values, .. }) = given.iter().find(|input| input.name == *name) else {
                bail!("the input `{name}` is missing; the network takes {}", self.describe_inputs())
            };
            let count = values.len() / spec.len();
            let fits_the_others = count == 1 || batch.count == 1 || count == batch.count;
            ensure!(
                count > 0 && values.len() == count * spec.len() && fits_the_others,
                "the input `{name}` has {} values; the network takes {}",
                values.len(),
                self.describe_inputs()
            );
            batch.count = batch.count.max(count);
            batch.inputs.push(match (spec.element_type, values) {
                (ElementType::F32, _) => Values::F32(values.to_floats()),
                (ElementType::I64, Values::I64(_)) => values.borrowed(),
                (ElementType::I64, Values::F32(_)) => bail!("the input `{name}` takes integers"),
            });
        }
        Ok(batch)
    }

    /// The inputs of one image of a batch.
    pub fn item<'a>(&self, batch: &'a Batch, image: usize) -> TVec<Values<'a>> {
        let part = |(spec, values): (&TensorSpec, &'a Values)| {
            let start = image * spec.len() % values.len();
            values.slice(start..start + spec.len())
        };
        self.inputs.iter().zip(&batch.inputs).map(part).collect()
    }

    /// Declares these shapes for a batch of `count`, and drops the declared shapes that may contradict them.
    pub fn fix_shapes(&self, graph: &mut GraphProto, count: usize) {
        let declare = |spec: &TensorSpec| {
            let dims = spec.batch_shape(count).into_iter().map(onnx::fixed);
            onnx::value_info(&spec.name, onnx::element_code(spec.element_type), dims)
        };
        graph.input = self.inputs.iter().map(declare).collect();
        graph.output = self.outputs.iter().map(declare).collect();
        graph.value_info.clear();
    }
}
