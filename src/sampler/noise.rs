//! Gaussian noise as `torch.randn` draws it from a CPU generator, so that seeds carry over.

use std::f64::consts::TAU;

use rand_mt::Mt;

/// PyTorch transforms uniform draws in blocks of this many.
const BLOCK: usize = 16;

/// One stream of random numbers.
pub struct Generator {
    twister: Mt,
    /// The second value of a pair drawn for a tensor smaller than a block.
    spare: Option<f64>,
}

impl Generator {
    /// As in PyTorch, only the low 32 bits of the seed count.
    pub fn new(seed: u64) -> Self {
        Self { twister: Mt::new(seed as u32), spare: None }
    }

    pub fn fill(&mut self, values: &mut [f32]) {
        if values.len() < BLOCK {
            return values.fill_with(|| self.normal() as f32);
        }
        values.fill_with(|| self.uniform());
        values.as_chunks_mut::<BLOCK>().0.iter_mut().for_each(|block| box_muller(block));
        if !values.len().is_multiple_of(BLOCK) {
            // PyTorch draws a whole last block afresh, over the end of the one before it.
            let start = values.len() - BLOCK;
            values[start..].fill_with(|| self.uniform());
            box_muller(&mut values[start..]);
        }
    }

    /// From 0 up to 1, as `torch.rand` draws it.
    pub fn uniform(&mut self) -> f32 {
        (self.twister.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32
    }

    fn wide_uniform(&mut self) -> f64 {
        let bits = u64::from(self.twister.next_u32()) << 32 | u64::from(self.twister.next_u32());
        (bits & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64
    }

    fn normal(&mut self) -> f64 {
        self.spare.take().unwrap_or_else(|| {
            let (sine, cosine) = (TAU * self.wide_uniform()).sin_cos();
            let radius = (-2.0 * (-self.wide_uniform()).ln_1p()).sqrt();
            self.spare = Some(radius * sine);
            radius * cosine
        })
    }
}

fn box_muller(block: &mut [f32]) {
    let (first, second) = block.split_at_mut(BLOCK / 2);
    for (first, second) in first.iter_mut().zip(second) {
        let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
        let (sine, cosine) = (TAU as f32 * *second).sin_cos();
        *first = radius * cosine;
        *second = radius * sine;
    }
}
