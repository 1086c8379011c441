//! Fits a solver's [`DetailFilter`], so that its flat areas have as much fine detail as the teacher's do.

use crate::sampler::{Detail, DetailFilter};

/// The share of the teacher's pixels that count as flat.
const FLAT_SHARE: f64 = 0.02;
/// Strengths from 0 to 1 are tried in this many steps.
const STRENGTH_STEPS: u8 = 20;

/// The energy of the fine detail at one pixel.
#[derive(Clone, Copy)]
struct Energy {
    /// In the pixel's neighbourhood, which is what sets the filter's gain.
    local: f32,
    /// In the pixel itself, over all channels.
    own: f32,
}

/// The same pixel in the teacher's image and in the solver's.
struct PixelPair {
    teacher: Energy,
    solver: Energy,
}

/// The strongest filter that leaves flat areas no smoother than the teacher's, or `None` if they have no extra grain.
pub fn fit<'a>(
    shape: [usize; 3],
    solver_images: &[f32],
    teacher_images: impl Iterator<Item = &'a [f32]>,
) -> Option<DetailFilter> {
    let flat = flattest_pixels(shape, solver_images, teacher_images);
    // Medians, since the solver may have put an edge where the teacher is flat, and that is not grain.
    let teacher_grain = median(flat.iter().map(|pixel| pixel.teacher.own))?;
    let threshold = 2.0 * median(flat.iter().map(|pixel| pixel.solver.local))?;
    let filtered_grain = |filter: DetailFilter| {
        median(flat.iter().map(|pixel| pixel.solver.own * filter.gain(pixel.solver.local).powi(2)))
    };
    (0..=STRENGTH_STEPS)
        .map(|step| DetailFilter { threshold, strength: f32::from(step) / f32::from(STRENGTH_STEPS) })
        .take_while(|&filter| filtered_grain(filter).is_some_and(|grain| grain >= teacher_grain))
        .last()
        .filter(|filter| filter.strength > 0.0 && filter.threshold > 0.0)
}

/// The pixels around which the teacher's images have the least detail.
fn flattest_pixels<'a>(
    shape: [usize; 3],
    solver_images: &[f32],
    teacher_images: impl Iterator<Item = &'a [f32]>,
) -> Vec<PixelPair> {
    let mut detail = Detail::new(shape);
    let mut pixels = Vec::new();
    for (solver_image, teacher_image) in solver_images.chunks_exact(shape.iter().product()).zip(teacher_images) {
        let pairs = energies(teacher_image, &mut detail).into_iter().zip(energies(solver_image, &mut detail));
        pixels.extend(pairs.map(|(teacher, solver)| PixelPair { teacher, solver }));
    }
    pixels.sort_by(|a, b| a.teacher.local.total_cmp(&b.teacher.local));
    pixels.truncate((FLAT_SHARE * pixels.len() as f64) as usize);
    pixels
}

/// One for each pixel. `detail` is scratch space for the image's shape.
fn energies(image: &[f32], detail: &mut Detail) -> Vec<Energy> {
    detail.measure(image);
    let pixel_count = detail.energy.len();
    let energy = |pixel: usize| {
        let channels = detail.values[pixel..].iter().step_by(pixel_count);
        Energy { local: detail.energy[pixel], own: channels.map(|value| value * value).sum() }
    };
    (0..pixel_count).map(energy).collect()
}

fn median(values: impl Iterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<f32> = values.collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::sampler::Generator;

    const SIDE: usize = 64;
    const SHAPE: [usize; 3] = [1, SIDE, SIDE];
    const BUSY_ROWS: Range<usize> = 0..16;
    const FLAT_ROWS: Range<usize> = 48..64;

    /// Strong noise in the top half, and noise of the deviation `grain` in the bottom half.
    fn half_flat_image(grain: f32) -> Vec<f32> {
        let mut image = vec![0.0; SIDE * SIDE];
        Generator::new(0).fill(&mut image);
        let (busy, flat) = image.split_at_mut(SIDE * SIDE / 2);
        busy.iter_mut().for_each(|value| *value *= 0.3);
        flat.iter_mut().for_each(|value| *value *= grain);
        image
    }

    #[test]
    fn grain_goes_from_the_flat_half_of_an_image_and_the_busy_half_stays() {
        let accurate = half_flat_image(0.01);
        let fit_to_accurate = |image: &[f32]| fit(SHAPE, image, std::iter::once(&accurate[..]));
        let error = |image: &[f32], rows: Range<usize>| {
            (SIDE * rows.start..SIDE * rows.end).map(|at| (image[at] - accurate[at]).powi(2)).sum::<f32>()
        };
        assert!(fit_to_accurate(&accurate).is_none());

        let mut grainy = half_flat_image(0.025);
        let error_before = error(&grainy, FLAT_ROWS);
        fit_to_accurate(&grainy).unwrap().apply(&mut grainy, &mut Detail::new(SHAPE));
        assert!(error(&grainy, FLAT_ROWS) < 0.3 * error_before);
        assert!(error(&grainy, BUSY_ROWS) < 0.01 * error_before);
    }
}
