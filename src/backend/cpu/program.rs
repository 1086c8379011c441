//! The fused part of a graph at one image size, in a form that is the same for every CPU.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::operand::Operand;
use crate::kernels::{Attention, Conv, Filters};

/// The operator that stands for a [`Segment`] in the graph that tract gets.
pub const SEGMENT_OPERATOR: &str = "FewstepSegment";

/// An index into [`Program::maps`].
pub type MapId = usize;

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
    /// Whether the result depends on the image. If not, it is kept while the timestep stays.
    pub varies: bool,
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
}

/// What is done to a kernel's input as it is read, in this order.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reading {
    pub sources: Vec<MapId>,
    pub norm: Option<Norm>,
    pub affine: Vec<Affine>,
    pub silu: bool,
    pub upsample: bool,
    /// Height and width, after upsampling.
    pub size: [usize; 2],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Norm {
    pub groups: usize,
    pub epsilon: f32,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Affine {
    /// Whether the values multiply, not add.
    pub scales: bool,
    pub values: ByChannel,
}

/// One value for each padded channel.
#[derive(Debug, Serialize, Deserialize)]
pub enum ByChannel {
    Weight(Weight),
    /// A map of one pixel.
    Map(MapId),
}

/// A constant of the graph, as the kernels want it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Weight {
    pub constant: Constant,
    pub form: Form,
    /// Where it lies among the packed weights, once they are laid out for a CPU.
    #[serde(skip)]
    pub words: Range<usize>,
}

impl Weight {
    pub fn new(constant: Constant, form: Form) -> Self {
        Self { constant, form, words: 0..0 }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Constant {
    /// A tensor in the bundle's weights.
    Stored(String),
    Inline(Vec<f32>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Form {
    Filters(Filters),
    /// Spread evenly over the channels of sources with these counts, each padded.
    Channels(Vec<usize>),
}

impl Op {
    pub fn reading(&self) -> Option<&Reading> {
        match self {
            Self::Conv(op) => Some(&op.reading),
            Self::Resample { reading, .. } => Some(reading),
            Self::Import(_) | Self::Attention { .. } => None,
        }
    }

    /// Every map that the operator reads.
    pub fn inputs(&self) -> Vec<MapId> {
        let as_map = |values: &ByChannel| if let ByChannel::Map(map) = values { Some(*map) } else { None };
        let mut inputs = match self {
            Self::Conv(op) => op.biases.iter().filter_map(as_map).chain(op.residual).collect(),
            Self::Attention { inputs, .. } => inputs.to_vec(),
            Self::Import(_) | Self::Resample { .. } => Vec::new(),
        };
        if let Some(reading) = self.reading() {
            inputs.extend(&reading.sources);
            inputs.extend(reading.affine.iter().filter_map(|affine| as_map(&affine.values)));
        }
        inputs
    }
}

impl Program {
    /// Every weight, in the order that it is read.
    pub fn weights(&mut self) -> Vec<&mut Weight> {
        let mut weights = Vec::new();
        for step in &mut self.steps {
            let (reading, biases, filters) = match &mut step.op {
                Op::Conv(op) => (&mut op.reading, &mut op.biases[..], Some(&mut op.weights)),
                Op::Resample { reading, .. } => (reading, &mut [][..], None),
                Op::Import(_) | Op::Attention { .. } => continue,
            };
            let vectors = reading.affine.iter_mut().map(|affine| &mut affine.values).chain(biases);
            weights.extend(
                vectors.filter_map(|values| if let ByChannel::Weight(weight) = values { Some(weight) } else { None }),
            );
            weights.extend(filters);
        }
        weights
    }
}
