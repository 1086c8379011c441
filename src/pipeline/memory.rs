//! Whether a model fits in the memory that this process may use.

use crate::{Precision, Progress};

/// What Stable Diffusion's decoder holds for each pixel. U-Nets on pixels need about as much.
const BYTES_FOR_A_PIXEL: u64 = 2200;

/// Says so if the model would not fit.
pub fn is_short(parameters: usize, [_, height, width]: [usize; 3], precision: Precision, progress: &Progress) -> bool {
    // Packing for Winograd's algorithm about doubles the weights.
    let weights = (parameters as u64).saturating_mul(if precision == Precision::F32 { 8 } else { 4 });
    let needed = weights.saturating_add(BYTES_FOR_A_PIXEL * (height * width) as u64);
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let contained = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    let free = system.available_memory().min(contained);
    let is_short = system.total_memory() > 0 && needed > free;
    if is_short {
        progress.note(&format!(
            "this needs about {} MB and {} MB are free, so --low-memory is on",
            needed / 1_000_000,
            free / 1_000_000
        ));
    }
    is_short
}
