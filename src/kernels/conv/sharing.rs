//! How a layer's work is shared among threads, and when its compact weights are expanded. No result depends on either.

use super::block::Blocking;
use super::branch::Branch;
use super::layer::Conv;
use crate::kernels::buffer::padded;
use crate::kernels::engine::Engine;
use crate::kernels::scratch::Scratch;
use crate::kernels::split::even_part_size;

/// The most that a layer's expanded weights, and a band's rows, may take, as multiples of a core's level-2 cache.
const CACHES_FOR_WEIGHTS: usize = 48;
const CACHES_FOR_ROWS: usize = 16;
/// With fewer, expanding a panel for each band would take more than a tenth of the time.
const LEAST_BAND_BLOCKS: usize = 4;

/// When compact weights are expanded. Whichever of the weights and the rows is smaller is held whole.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expanding {
    /// The weights are stored as they are multiplied.
    Never,
    /// All panels go to the shared scratch before the first block.
    AtOnce,
    /// A thread expands one panel into its own scratch, and multiplies it by all the blocks of a band.
    ByPanel,
}

#[derive(Clone, Copy)]
pub(super) struct Sharing {
    pub expanding: Expanding,
    /// The first blocks, each of which one thread prepares and multiplies alone.
    pub private_blocks: usize,
    /// The threads share the other blocks, in *bands* of this many.
    pub band_blocks: usize,
    /// The floats of the shared scratch before a band's rows.
    pub expanded_len: usize,
    /// The floats that each block keeps from one phase to the next.
    pub kept_len: usize,
    pub scratch_len: usize,
}

impl Sharing {
    pub fn new(conv: &Conv, blocking: Blocking, branch: Option<&Branch>, engine: Engine, threads: usize) -> Self {
        let blocks = blocking.block_count(conv);
        let kept_len = blocking.kept_len(branch);
        let panel_len = conv.filters.panel_len(engine.layout());
        let weights_len = padded(conv.filters.panels(engine.layout()) * panel_len);
        let cache_len = engine.cache_bytes() / size_of::<f32>();
        let expanding = match conv.filters.compact {
            None => Expanding::Never,
            Some(_) if weights_len <= (blocks * kept_len).min(CACHES_FOR_WEIGHTS * cache_len) => Expanding::AtOnce,
            Some(_) => Expanding::ByPanel,
        };
        if expanding == Expanding::ByPanel {
            let band_blocks = even_part_size(blocks, (CACHES_FOR_ROWS * cache_len / kept_len).max(LEAST_BAND_BLOCKS));
            let scratch_len =
                Scratch::required_len(threads, blocking.temporary_len + panel_len, band_blocks * kept_len);
            return Self { expanding, private_blocks: 0, band_blocks, expanded_len: 0, kept_len, scratch_len };
        }
        // While there is a block for every thread, each works alone and keeps its rows in its own cache.
        let band_blocks = blocks % threads;
        let expanded_len = if expanding == Expanding::AtOnce { weights_len } else { 0 };
        let shared_len = expanded_len + band_blocks * kept_len;
        let scratch_len = Scratch::required_len(threads, blocking.temporary_len + kept_len, shared_len);
        Self { expanding, private_blocks: blocks - band_blocks, band_blocks, expanded_len, kept_len, scratch_len }
    }
}
