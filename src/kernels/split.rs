//! Splitting a range of work into parts.

use std::ops::Range;

/// Part number `index` of `0..total`, which is cut into parts of `size`. The last part may be shorter.
#[inline(always)]
pub fn part_range(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// The size that cuts `total` into the fewest parts of at most `max_size`, as evenly as possible.
pub fn even_part_size(total: usize, max_size: usize) -> usize {
    total.div_ceil(total.div_ceil(max_size.max(1)))
}
