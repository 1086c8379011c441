//! Fits the calming of flat areas, so that they have as much fine detail as the teacher's do.

use crate::sampler::{Calm, Detail};

/// The share of the teacher's pixels that count as flat.
const FLAT_SHARE: f64 = 0.02;

/// `None` if the solver's `images` have no more grain than the `accurate` ones.
pub fn fit<'a>(shape: [usize; 3], images: &[f32], accurate: impl Iterator<Item = &'a [f32]>) -> Option<Calm> {
    let (mut detail, pixels) = (Detail::new(shape), shape[1] * shape[2]);
    // Each pixel's local energy, and its own.
    let mut energies = |image: &[f32]| {
        detail.measure(image);
        let own = |pixel: usize| detail.values[pixel..].iter().step_by(pixels).map(|value| value * value).sum::<f32>();
        (0..pixels).map(|pixel| (detail.energy[pixel], own(pixel))).collect::<Vec<_>>()
    };
    let pairs = images.chunks_exact(shape[0] * pixels).zip(accurate);
    let mut flat: Vec<_> =
        pairs.flat_map(|(image, accurate)| energies(accurate).into_iter().zip(energies(image))).collect();
    flat.sort_by(|(a, _), (b, _)| a.0.total_cmp(&b.0));
    flat.truncate((FLAT_SHARE * flat.len() as f64) as usize);
    // Where the teacher is flat, the solver may have put an edge, which is no grain.
    let median = |mut values: Vec<f32>| {
        values.sort_by(f32::total_cmp);
        values.get(values.len() / 2).copied()
    };
    let wanted = median(flat.iter().map(|((_, own), _)| *own).collect())?;
    let threshold = 2.0 * median(flat.iter().map(|(_, (local, _))| *local).collect())?;
    let strengths = (0..=20u8).map(|step| Calm { threshold, strength: f32::from(step) / 20.0 });
    let left = |calm: Calm| median(flat.iter().map(|&(_, (local, own))| own * calm.gain(local).powi(2)).collect());
    strengths
        .take_while(|&calm| left(calm) >= Some(wanted))
        .last()
        .filter(|calm| calm.strength > 0.0 && threshold > 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::Generator;

    #[test]
    fn grain_goes_from_the_flat_half_of_an_image_and_the_busy_half_stays() {
        let (mut noise, shape) = (vec![0.0; 64 * 64], [1, 64, 64]);
        Generator::new(0).fill(&mut noise);
        let image = |grain: f32| -> Vec<f32> {
            noise.iter().enumerate().map(|(at, value)| value * if at < 2048 { 0.3 } else { grain }).collect()
        };
        let (accurate, mut grainy) = (image(0.01), image(0.025));
        assert!(fit(shape, &accurate, [&accurate[..]].into_iter()).is_none());
        let error = |image: &[f32], rows: std::ops::Range<usize>| {
            (64 * rows.start..64 * rows.end).map(|at| (image[at] - accurate[at]).powi(2)).sum::<f32>()
        };
        let before = error(&grainy, 48..64);
        fit(shape, &grainy, [&accurate[..]].into_iter()).unwrap().apply(&mut grainy, &mut Detail::new(shape));
        assert!(error(&grainy, 48..64) < 0.3 * before && error(&grainy, 0..16) < 0.01 * before);
    }
}
