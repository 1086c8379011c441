//! The fused part of a graph at one image size, in a form that is the same for every CPU.

use std::ops::Range;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::operand::Operand;
use crate::bundle::Weights;
use crate::kernels::{Algorithm, Attention, Conv, Encoding, Filters, Input, Layout, Pointwise, Source, padded};

/// The operator that stands for a [`Segment`] in the graph that tract gets.
pub const SEGMENT_OPERATOR: &str = "FewstepSegment";

/// An index into [`Program::maps`].
pub type MapId = usize;

/// A bit for each of the graph's inputs. The first is the image; the others are shared by a batch.
pub type Inputs = u8;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub maps: Vec<Operand>,
    pub steps: Vec<Step>,
    pub segments: Vec<Segment>,
}

/// Steps that run with no stock operator between them. Maps stay in our memory from one segment to
/// the next; only those that tract reads or writes are copied.
#[derive(Debug, Serialize, Deserialize)]
pub struct Segment {
    pub steps: Range<usize>,
    /// The maps that tract reads afterwards, with their ONNX shapes.
    pub exports: Vec<(MapId, Vec<usize>)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub op: Op,
    pub output: MapId,
    /// The inputs that the result depends on.
    pub depends: Inputs,
}

impl Step {
    /// Whether the result depends on the image. If not, it is kept while the shared inputs stay.
    pub fn varies(&self) -> bool {
        self.depends & 1 == 1
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Op {
    /// Copies the segment's input with this number from tract.
    Import(usize),
    Conv(Box<ConvOp>),
    Resample {
        reading: Reading,
        average: bool,
    },
    Attention {
        attention: Attention,
        inputs: [MapId; 3],
    },
    Pointwise {
        pointwise: Pointwise,
        inputs: Vec<MapId>,
    },
    LayerNorm {
        input: MapId,
        epsilon: f32,
    },
    /// The table's row for each of the input's values.
    Lookup {
        input: MapId,
        table: Weight,
    },
}

/// `(conv(reading) + biases + residual) * gain`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConvOp {
    pub reading: Reading,
    pub conv: Conv,
    pub weights: Weight,
    pub biases: Vec<ByChannel>,
    pub residual: Option<MapId>,
    pub gain: f32,
    /// Whether its rounding errors would count for so much that `half` runs it in `f32`.
    pub is_sensitive: bool,
}

/// What is done to a kernel's input as it is read, in this order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub sources: Vec<MapId>,
    pub norm: Option<Norm>,
    pub affine: Vec<Affine>,
    pub silu: bool,
    pub upsample: bool,
    /// Height and width, after upsampling.
    pub size: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    pub groups: usize,
    pub epsilon: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Affine {
    /// Whether the values multiply, not add.
    pub scales: bool,
    pub values: ByChannel,
}

/// One value for each padded channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ByChannel {
    Weight(Weight),
    /// A map of one pixel.
    Map(MapId),
}

/// A constant of the graph, as the kernels want it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Weight {
    pub constant: Constant,
    pub form: Form,
    /// Another layer that it is passed through as it is packed.
    pub then: Option<Box<Square>>,
    /// Where it lies among the packed weights, once they are laid out for a CPU.
    #[serde(skip)]
    words: OnceLock<Range<usize>>,
}

/// The weights of a linear layer with as many outputs as inputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Square {
    pub constant: Constant,
    /// Whether they are `[inputs][outputs]`.
    pub transposed: bool,
}

impl Weight {
    pub fn new(constant: Constant, form: Form) -> Self {
        Self { constant, form, then: None, words: OnceLock::new() }
    }

    pub fn words(&self) -> Range<usize> {
        self.words.get().cloned().unwrap_or_default()
    }

    /// Passed through another layer as it is packed.
    pub fn through(&self, next: Square) -> Self {
        Self { then: Some(next.into()), ..self.clone() }
    }

    /// Its name, if it is in the bundle's weights.
    pub fn name(&self) -> Option<&str> {
        if let Constant::Stored(name) = &self.constant { Some(name) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Constant {
    /// A tensor in the bundle's weights.
    Stored(String),
    Inline(Vec<f32>),
}

impl Constant {
    pub fn values<'a>(&'a self, stored: &'a Weights) -> &'a [f32] {
        match self {
            Self::Stored(name) => stored.values(name),
            Self::Inline(values) => values,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Filters(Filters),
    /// Spread evenly over the channels of sources with these counts, each padded.
    Channels(Vec<usize>),
    /// This many values, as they are.
    Table(usize),
}

impl Form {
    pub fn packed_len(&self, layout: Layout) -> usize {
        match self {
            Self::Filters(filters) => filters.packed_len(layout),
            Self::Table(len) => *len,
            Self::Channels(counts) => counts.iter().copied().map(padded).sum(),
        }
    }
}

impl ByChannel {
    fn map(&self) -> Option<MapId> {
        if let Self::Map(map) = self { Some(*map) } else { None }
    }
}

impl Reading {
    pub fn maps(&self) -> Vec<MapId> {
        self.sources.iter().copied().chain(self.affine.iter().filter_map(|affine| affine.values.map())).collect()
    }

    /// `scale` and `shift` stand for the norm and the affine maps.
    pub fn input<'a>(&self, sources: &'a [Source<'a>], scale: &'a [f32], shift: &'a [f32]) -> Input<'a> {
        Input { sources, size: self.size, upsample: self.upsample, scale, shift, silu: self.silu }
    }
}

impl Op {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Conv(op) => Some(&op.reading),
            Self::Resample { reading, .. } => Some(reading),
            _ => None,
        }
    }

    /// Every map that the operator reads.
    pub fn inputs(&self) -> Vec<MapId> {
        match self {
            Self::Conv(op) => {
                op.biases.iter().filter_map(ByChannel::map).chain(op.residual).chain(op.reading.maps()).collect()
            }
            Self::Resample { reading, .. } => reading.maps(),
            Self::Attention { inputs, .. } => inputs.to_vec(),
            Self::Pointwise { inputs, .. } => inputs.clone(),
            Self::LayerNorm { input, .. } | Self::Lookup { input, .. } => vec![*input],
            Self::Import(_) => Vec::new(),
        }
    }

    /// Every weight that the operator reads.
    pub fn weights(&self) -> Vec<&Weight> {
        let biases = if let Self::Conv(op) = self { &op.biases[..] } else { &[] };
        let vectors =
            self.reading().into_iter().flat_map(|reading| &reading.affine).map(|affine| &affine.values).chain(biases);
        vectors
            .filter_map(|values| if let ByChannel::Weight(weight) = values { Some(weight) } else { None })
            .chain(self.bulk())
            .collect()
    }

    /// The weight that is read in bulk: a convolution's filters, or a table.
    pub fn bulk(&self) -> Option<&Weight> {
        match self {
            Self::Conv(op) => Some(&op.weights),
            Self::Lookup { table, .. } => Some(table),
            _ => None,
        }
    }

    /// Its kernel and shape, and the operations that a direct computation would need.
    pub fn describe(&self) -> (String, usize) {
        match self {
            Self::Import(_) => ("copy from tract".into(), 0),
            Self::Lookup { .. } => ("lookup".into(), 0),
            Self::Resample { .. } => ("resample".into(), 0),
            Self::Pointwise { .. } => ("pointwise".into(), 0),
            Self::LayerNorm { .. } => ("layer norm".into(), 0),
            Self::Attention { attention: attention @ Attention { heads, head_size, queries, keys, .. }, .. } => {
                (format!("attention {heads}x{head_size} on {queries}x{keys} tokens"), attention.operations())
            }
            Self::Conv(op) => {
                let (filters, [height, width]) = (&op.conv.filters, op.conv.size);
                let method = match filters.algorithm {
                    Algorithm::Direct => format!("direct {}x{}", filters.kernel[0], filters.kernel[1]),
                    Algorithm::Doubled => "upsampling 3x3".into(),
                    Algorithm::Winograd2 => "winograd F(2)".into(),
                    Algorithm::Winograd4 => "winograd F(4)".into(),
                };
                let inputs: usize = filters.inputs.iter().sum();
                let precision = match filters.encoding {
                    Some(Encoding::I8) => ", int8",
                    Some(Encoding::F32) => ", f32",
                    _ => "",
                };
                (format!("{method} {inputs}>{} at {height}x{width}{precision}", filters.outputs), op.conv.operations())
            }
        }
    }
}

impl Program {
    /// Whether only one step reads `map`, and tract does not.
    pub fn is_read_once(&self, map: MapId) -> bool {
        self.steps.iter().filter(|step| step.op.inputs().contains(&map)).count() == 1
            && self.segments.iter().flat_map(|segment| &segment.exports).all(|(export, _)| *export != map)
    }

    pub fn remove_step(&mut self, index: usize) -> Step {
        for end in self.segments.iter_mut().flat_map(|segment| [&mut segment.steps.start, &mut segment.steps.end]) {
            *end -= usize::from(*end > index);
        }
        self.steps.remove(index)
    }

    /// Every weight, in the order that it is read.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.steps.iter().flat_map(|step| step.op.weights())
    }
}

/// Gives the weights their places, one after another, and returns the words that they take.
pub fn lay_out<'a>(weights: impl Iterator<Item = &'a Weight>, layout: Layout) -> usize {
    weights
        .fold(0, |start, weight| padded(weight.words.get_or_init(|| start..start + weight.form.packed_len(layout)).end))
}
