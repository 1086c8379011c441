//! The trait that every fused operator implements.

use tract_onnx::pb::NodeProto;

use super::backward::{Backward, BackwardSizing};
use super::forward::Forward;
use super::matcher::{Match, Matcher};
use super::prologue::Prologue;
use super::workers::BackwardScratch;
use crate::backend::cpu::operand::{MapId, Order};
use crate::backend::cpu::weight::Weight;
use crate::backend::options::Precision;
use crate::kernels::{self, Encoding, Engine, Filters};

/// The pattern of an operator in an ONNX graph. It implements [`Self::match_node`] or [`Self::match_value`].
///
/// A match is only an offer. It becomes a step if something turns out to need its output.
pub trait Pattern: Sized {
    /// Is tried on every node, from the last to the first. The match may take in later nodes too, and then has their
    /// output. It is for operators that know from the node which axis holds the channels.
    fn match_node(_matcher: &mut Matcher, _node: &NodeProto) -> Option<Match<Self>> {
        None
    }

    /// The order that [`Self::match_value`] would give `value`, for later operators to find in [`Matcher::orders`]. It
    /// is asked of every value that has no order yet, from the first to the last.
    fn value_order(_matcher: &Matcher, _node: &NodeProto, _value: &str) -> Option<Order> {
        None
    }

    /// Is tried on each value of `node` that is needed, and that no [`Self::match_node`] has offered to compute.
    fn match_value(_matcher: &mut Matcher, _node: &NodeProto, _value: &str) -> Option<Match<Self>> {
        None
    }
}

/// An operator that computes one feature map from others.
pub trait Operator: Sync {
    /// Its kernel and shape, as `bench` shows them.
    fn describe(&self) -> String;

    /// The multiplies and adds that a direct computation would need.
    fn operations(&self) -> usize {
        0
    }

    /// Every map that it reads.
    fn inputs(&self) -> Vec<MapId>;

    /// Every weight that it reads, in the order that it does.
    fn weights(&self) -> Vec<&Weight> {
        Vec::new()
    }

    /// The one of its weights that is large: filters or a table. It arrives as [`Forward::bulk_weight`].
    fn bulk_weight(&self) -> Option<&Weight> {
        None
    }

    /// What it does to its input as it reads it.
    fn prologue(&self) -> Option<&Prologue> {
        None
    }

    /// Whether the channels of its output have similar ranges, so that a layer may read them in 8 bits.
    fn has_even_channels(&self) -> bool {
        false
    }

    /// Chooses its algorithm and the encoding of its weights for one CPU and precision.
    fn specialise(&mut self, _setting: &Specialisation) {}

    /// The floats that it needs in [`Forward::scratch`].
    fn scratch_len(&self, _engine: Engine, _threads: usize) -> usize {
        0
    }

    /// The length of its output's statistics. Only an operator that takes [`Forward::moments`] overrides this.
    fn moments_len(&self, _engine: Engine, output: &Order) -> usize {
        kernels::moments_len(output.pixels(), output.channels())
    }

    /// Computes its output for one image, with zeros in the padding. It allocates nothing on its usual path.
    fn forward(&self, step: &mut Forward);

    /// What to call it in the refusal to differentiate a network, if it has no backward pass.
    fn missing_gradient(&self) -> Option<&'static str> {
        None
    }

    /// The maps whose values its backward pass reads. The tape keeps them until then.
    fn saved_for_backward(&self, _output: MapId) -> Vec<MapId> {
        self.inputs()
    }

    /// The filters that its backward pass packs its bulk weight as.
    fn adjoint_filters(&self) -> Option<Filters> {
        None
    }

    fn backward_scratch(&self, _sizing: &BackwardSizing) -> BackwardScratch {
        BackwardScratch::default()
    }

    /// Takes its output's gradient to those of its inputs and weights, for all the images of a pass.
    fn backward(&self, step: &mut Backward);
}

/// What a step's choice of precision depends on.
pub struct Specialisation<'a> {
    /// Never `Auto`.
    pub precision: Precision,
    /// The engine's own encoding at that precision.
    pub encoding: Encoding,
    /// Whether the precision is `int8` and the CPU has products of bytes.
    pub multiplies_bytes: bool,
    /// Whether the pack must be small, and the same for every image size.
    pub is_lean: bool,
    pub depends_on_image: bool,
    /// Whether it is the network's first or last layer with a kernel larger than 1x1.
    pub is_outermost: bool,
    /// [`Operator::has_even_channels`] for each map that is computed before it.
    pub has_even_channels: &'a [bool],
}
