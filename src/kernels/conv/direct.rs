//! Direct convolution. Each input pixel is encoded once as a row, and each tap is a matrix product on those rows.

use std::ops::Range;

use super::block::{Block, BlockKernel, BlockScratch, Blocking, ConvArgs, Purpose};
use super::layer::Conv;
use crate::kernels::encode::encode_row;
use crate::kernels::engine::Engine;
use crate::kernels::gemm::Gemm;
use crate::kernels::layout::Word;
use crate::kernels::pointer::Strided;
use crate::kernels::simd::{Accuracy, Arithmetic, Vector};
use crate::kernels::split::even_part_size;

const MAX_BLOCK_PIXELS: usize = 128;

/// A block's rows are the pixels of its input window, and its sums are `[output pixel][panel column]`.
pub struct Direct;

/// The size of the input that a block reads, with its padding.
struct Window {
    height: usize,
    width: usize,
}

impl Window {
    fn new(conv: &Conv, block_height: usize, block_width: usize) -> Self {
        Self {
            height: (block_height - 1) * conv.stride[0] + conv.filters.kernel[0],
            width: (block_width - 1) * conv.stride[1] + conv.filters.kernel[1],
        }
    }

    fn pixel_count(&self) -> usize {
        self.height * self.width
    }
}

// SAFETY: a unit is a pixel of the window, and has one row of its own in `rows_len`. `temporary_len` covers a pixel's
// channels in `prepare`, and in `multiply` the sums of a block, which has at most `MAX_BLOCK_PIXELS` pixels.
unsafe impl BlockKernel for Direct {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking {
        let layout = engine.layout();
        let depth = conv.filters.depth();
        let row_stride = layout.encoding.row_stride(depth);
        // Every panel reads all the rows again, so they get half of the cache. The weights stream through the rest.
        let pixels_in_cache = engine.cache_bytes() / 2 / (4 * row_stride * conv.stride[0] * conv.stride[1]);
        let pixels = (1usize << pixels_in_cache.max(1).ilog2()).clamp(MAX_BLOCK_PIXELS / 4, MAX_BLOCK_PIXELS);
        // The windows of neighbouring blocks overlap, and a squarer block has less overlap to encode twice.
        let max_width = if conv.filters.kernel[0] > 1 { 16 } else { pixels };
        let width = even_part_size(conv.size[1], max_width);
        let height = even_part_size(conv.size[0], pixels / width);
        Blocking {
            height,
            width,
            rows_len: Window::new(conv, height, width).pixel_count() * row_stride,
            sum_rows: height * width,
            temporary_len: depth.max(MAX_BLOCK_PIXELS * layout.panel),
        }
    }

    fn unit_count(conv: &Conv, block: Block) -> usize {
        Window::new(conv, block.height, block.width).pixel_count()
    }

    fn sum_rows(block: Block) -> usize {
        block.height * block.width
    }

    #[inline(always)]
    unsafe fn prepare<A: Arithmetic>(args: &ConvArgs, block: Block, units: Range<usize>, scratch: BlockScratch) {
        let conv = args.conv;
        let window = Window::new(conv, block.height, block.width);
        let top = (block.top * conv.stride[0]).wrapping_sub(conv.padding[0]);
        let left = (block.left * conv.stride[1]).wrapping_sub(conv.padding[1]);
        for unit in units {
            let row = scratch.rows.add(unit * A::ENCODING.row_stride(args.depth));
            // Values in `f32` need no encoding, so they go straight into the row.
            let values = if A::ENCODING.is_scaled() { scratch.temporary } else { row };
            let pixel = args.input.pixel(top.wrapping_add(unit / window.width), left.wrapping_add(unit % window.width));
            args.input.read::<A::Vector, 1>(
                [pixel],
                Accuracy::for_encoding(A::ENCODING),
                args.factors,
                #[inline(always)]
                |channel, [value]| value.store(values.add(channel)),
            );
            if A::ENCODING.is_scaled() {
                encode_row::<A>(values, args.depth, row);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<A: Arithmetic>(
        args: &ConvArgs,
        block: Block,
        purpose: Purpose,
        weights: *const Word,
        scratch: BlockScratch,
    ) {
        let conv = args.conv;
        let [kernel_height, kernel_width] = conv.filters.kernel;
        let window = Window::new(conv, block.height, block.width);
        let row_stride = A::ENCODING.row_stride(args.depth);
        let pixel_count = block.height * block.width;

        // For each output pixel, these are the offset of the row that its first tap reads, and its index in the map.
        let mut row_offsets = [0; MAX_BLOCK_PIXELS];
        for y in 0..block.height {
            for x in 0..block.width {
                row_offsets[y * block.width + x] =
                    (y * conv.stride[0] * window.width + x * conv.stride[1]) * row_stride;
            }
        }
        let mut map_pixels = [0; MAX_BLOCK_PIXELS];
        block.pixels(conv.size[1]).enumerate().for_each(|(index, pixel)| map_pixels[index] = pixel);

        // The right half of a gated panel holds the gates, which are not written.
        let channel_count = if conv.filters.gated { A::LAYOUT.panel / 2 } else { A::LAYOUT.panel };
        let first_channel = purpose.next_output_panel() * channel_count;
        let sums = Strided { start: scratch.temporary, stride: A::LAYOUT.panel };
        for tap in 0..kernel_height * kernel_width {
            let tap_rows = scratch.rows.add((tap / kernel_width * window.width + tap % kernel_width) * row_stride);
            let gemm = Gemm {
                rows: pixel_count,
                depth: args.depth,
                panel: weights.add(tap * A::LAYOUT.panel_len(args.depth)),
                out: sums,
                accumulate: tap > 0,
                prefetch_next_panel: true,
            };
            gemm.run::<A>(
                #[inline(always)]
                |pixel| {
                    if tap == 0 {
                        args.epilogue.prefetch::<A::Vector>(map_pixels[pixel], first_channel, channel_count);
                    }
                    tap_rows.add(row_offsets[pixel])
                },
            );
        }
        if purpose.complete::<A>(sums.start) {
            let channels = first_channel..first_channel + channel_count;
            write_sums::<A::Vector>(
                args,
                block,
                &map_pixels[..pixel_count],
                channels,
                sums,
                Accuracy::for_encoding(A::ENCODING),
            );
        }
    }
}

/// Passes the sums of one panel through the epilogue. The last panel's `channels` may reach past the map's.
///
/// # Safety
/// The CPU supports `V`. `map_pixels` are those of `block`, and `sums` has a row of a panel's width for each.
/// `channels` are whole vectors, and no other thread writes them in this block.
#[inline(always)]
unsafe fn write_sums<V: Vector>(
    args: &ConvArgs,
    block: Block,
    map_pixels: &[usize],
    channels: Range<usize>,
    sums: Strided,
    accuracy: Accuracy,
) {
    let gated = args.conv.filters.gated;
    for channel in (channels.start..channels.end.min(args.epilogue.stride())).step_by(V::LANES) {
        let mut writer = args.epilogue.writer::<V>(channel);
        for (index, &pixel) in map_pixels.iter().enumerate() {
            let sum = sums.row(index).add(channel - channels.start);
            if gated {
                writer.write_gated(pixel, V::load(sum), V::load(sum.add(sums.stride / 2)), accuracy);
            } else {
                writer.write(pixel, V::load(sum));
            }
        }
        writer.finish(block.index);
    }
}
