//! The shape of a layer's weights, and the lengths that they pack to.

use serde::{Deserialize, Serialize};

use super::algorithm::Algorithm;
use super::compact::{Compact, CompactLayout};
use crate::kernels::buffer::padded;
use crate::kernels::layout::{Encoding, Layout};

/// The shape of a layer's weights, and how they are stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filters {
    /// The channel count of each source that is concatenated into the input.
    pub inputs: Vec<usize>,
    pub outputs: usize,
    pub kernel: [usize; 2],
    /// Whether the weights are `[inputs][outputs][taps in reverse]`, not `[outputs][inputs][taps]`.
    pub transposed: bool,
    pub algorithm: Algorithm,
    /// The encoding, if it has fewer or more bits than the engine's own.
    pub encoding: Option<Encoding>,
    /// How the weights are stored, if not as the panels that are multiplied.
    pub compact: Option<Compact>,
    /// Whether the first half of the outputs is multiplied by the GELU of the second half (GEGLU). Each half is then a
    /// whole number of cache lines, and each panel holds some values together with their gates.
    pub gated: bool,
}

/// Where one source's channels lie among the input's.
#[derive(Clone, Copy)]
pub(in crate::kernels) struct SourceChannels {
    pub count: usize,
    /// The first channel's index in the weights, where the sources have no gaps between them.
    pub start: usize,
    /// The first channel's index in the depth of the products, where each source is padded.
    pub padded_start: usize,
}

impl Filters {
    /// Filters at the engine's own precision, with no gate.
    pub fn new(inputs: Vec<usize>, outputs: usize, kernel: [usize; 2], transposed: bool, algorithm: Algorithm) -> Self {
        Self { inputs, outputs, kernel, transposed, algorithm, encoding: None, compact: None, gated: false }
    }

    /// The number of input channels, with their padding.
    pub fn depth(&self) -> usize {
        self.inputs.iter().copied().map(padded).sum()
    }

    pub(in crate::kernels) fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The number of weights.
    pub fn count(&self) -> usize {
        self.inputs.iter().sum::<usize>() * self.outputs * self.taps()
    }

    /// The layout that the weights are stored in for an engine of this layout.
    pub(in crate::kernels) fn layout(&self, engine_layout: Layout) -> Layout {
        match self.encoding {
            // A register holds half as many 32-bit sums as it does fp16 ones.
            Some(encoding) if engine_layout.encoding == Encoding::F16 => {
                Layout { encoding, panel: engine_layout.panel / 2 }
            }
            Some(encoding) => Layout { encoding, ..engine_layout },
            None => engine_layout,
        }
    }

    /// The number of panels that the output channels fill.
    pub fn panels(&self, layout: Layout) -> usize {
        padded(self.outputs).div_ceil(self.layout(layout).panel)
    }

    /// The output channel in a column of a panel of this `width`. A gated panel has values on the left and their gates
    /// on the right.
    #[inline(always)]
    pub(super) fn output_channel(&self, width: usize, panel: usize, column: usize) -> usize {
        if self.gated {
            let half = width / 2;
            column / half * self.outputs / 2 + panel * half + column % half
        } else {
            panel * width + column
        }
    }

    /// The words of one panel of output channels as it is multiplied.
    pub(super) fn panel_len(&self, layout: Layout) -> usize {
        self.algorithm.products(self.taps()) * self.layout(layout).panel_len(self.depth())
    }

    pub(super) fn compact_layout(&self, layout: Layout) -> Option<CompactLayout> {
        self.compact.map(|format| CompactLayout::new(format, self.layout(layout), self.depth(), self.taps()))
    }

    /// The words that one panel of output channels packs to.
    pub fn packed_panel_len(&self, layout: Layout) -> usize {
        self.compact_layout(layout).map_or(self.panel_len(layout), CompactLayout::len)
    }

    /// The words before the first panel. Where anything is rounded, they hold each input channel's balancing factor.
    pub fn factors_len(&self, layout: Layout) -> usize {
        let is_rounded = self.compact.is_some_and(|format| !format.holds_floats());
        if is_rounded || self.layout(layout).encoding.is_scaled() { self.depth() } else { 0 }
    }

    pub fn packed_len(&self, layout: Layout) -> usize {
        self.factors_len(layout) + self.panels(layout) * self.packed_panel_len(layout)
    }

    pub(in crate::kernels) fn source_channels(&self) -> impl Iterator<Item = SourceChannels> {
        let mut start = 0;
        let mut padded_start = 0;
        self.inputs.iter().map(move |&count| {
            let source = SourceChannels { count, start, padded_start };
            start += count;
            padded_start += padded(count);
            source
        })
    }
}
