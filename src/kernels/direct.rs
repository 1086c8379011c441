//! Direct convolution: each input pixel is encoded once, and each tap is a product on those rows.

use std::ops::Range;

use super::arithmetic::{Arithmetic, encode_row};
use super::conv::{Block, Blocking, Conv, Job, Method, even_part};
use super::engine::Engine;
use super::gemm::Product;
use super::vector::Vector;

const MOST_PIXELS: usize = 128;

pub struct Direct;

/// The height and width of the input that a block of this size reads.
fn window(conv: &Conv, size: [usize; 2]) -> [usize; 2] {
    [0, 1].map(|axis| (size[axis] - 1) * conv.stride[axis] + conv.filters.kernel[axis])
}

impl Method for Direct {
    fn blocking(conv: &Conv, engine: Engine) -> Blocking {
        let (layout, depth) = (engine.layout(), conv.filters.depth());
        let row_stride = layout.encoding.row_stride(depth);
        let fitting = engine.cache_bytes() / 2 / (4 * row_stride * conv.stride[0] * conv.stride[1]);
        let pixels = (1usize << fitting.max(1).ilog2()).clamp(MOST_PIXELS / 4, MOST_PIXELS);
        // Squarer blocks share more of their taps.
        let widest = if conv.filters.kernel[0] > 1 { 16 } else { pixels };
        let width = even_part(conv.size[1], widest);
        let size = [even_part(conv.size[0], pixels / width), width];
        let [rows, columns] = window(conv, size);
        Blocking { size, rows_len: rows * columns * row_stride, temporary_len: depth.max(MOST_PIXELS * layout.panel) }
    }

    fn units(conv: &Conv, block: Block) -> usize {
        window(conv, block.size).iter().product()
    }

    #[inline(always)]
    unsafe fn prepare<A: Arithmetic>(
        job: &Job,
        block: Block,
        units: Range<usize>,
        rows: *mut f32,
        temporary: *mut f32,
    ) {
        let conv = job.conv;
        let columns = window(conv, block.size)[1];
        let [top, left] = [0, 1].map(|axis| (block.origin[axis] * conv.stride[axis]).wrapping_sub(conv.padding[axis]));
        for unit in units {
            let row = rows.add(unit * A::ENCODING.row_stride(job.depth));
            let values = if A::ENCODING.is_scaled() { temporary } else { row };
            let pixel = job.input.pixel(top.wrapping_add(unit / columns), left.wrapping_add(unit % columns));
            job.input.read::<A::Vector, 1>(
                [pixel],
                A::ENCODING.is_scaled().then_some(job.factors),
                #[inline(always)]
                |channel, [value]| value.store(values.add(channel)),
            );
            if A::ENCODING.is_scaled() {
                encode_row::<A>(values, job.depth, row);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<A: Arithmetic>(
        job: &Job,
        block: Block,
        panel: usize,
        weights: *const f32,
        rows: *const f32,
        sums: *mut f32,
    ) {
        let conv = job.conv;
        let ([height, width], [kernel_height, kernel_width]) = (block.size, conv.filters.kernel);
        let (columns, row_stride) = (window(conv, block.size)[1], A::ENCODING.row_stride(job.depth));
        let panel_width = A::LAYOUT.panel;
        // Each output pixel's first row of input, and its place in the map.
        let mut offsets = [0; MOST_PIXELS];
        for y in 0..height {
            for x in 0..width {
                offsets[y * width + x] = (y * conv.stride[0] * columns + x * conv.stride[1]) * row_stride;
            }
        }
        let mut places = [0; MOST_PIXELS];
        block.pixels(conv.size[1]).enumerate().for_each(|(index, pixel)| places[index] = pixel);
        let (gated, written) = (conv.filters.gated, panel_width >> usize::from(conv.filters.gated));
        let first = panel * written;
        for tap in 0..kernel_height * kernel_width {
            let corner = rows.add((tap / kernel_width * columns + tap % kernel_width) * row_stride);
            let product = Product {
                rows: height * width,
                depth: job.depth,
                panel: weights.add(tap * A::LAYOUT.panel_len(job.depth)),
                out: sums,
                out_stride: panel_width,
                accumulate: tap > 0,
                prefetches: true,
            };
            product.run::<A>(
                #[inline(always)]
                |pixel| {
                    if tap == 0 {
                        job.epilogue.prefetch::<A::Vector>(places[pixel], first, written);
                    }
                    corner.add(offsets[pixel])
                },
            );
        }
        for channel in (first..job.epilogue.stride().min(first + written)).step_by(A::Vector::LANES) {
            let mut writer = job.epilogue.writer::<A::Vector>(channel);
            for (index, &pixel) in places[..height * width].iter().enumerate() {
                let from = sums.add(index * panel_width + channel - first);
                if gated {
                    writer.put_gated(pixel, A::Vector::load(from), A::Vector::load(from.add(written)));
                } else {
                    writer.put(pixel, A::Vector::load(from));
                }
            }
            writer.finish(block.index);
        }
    }
}
