//! Compares a fitted solver with the other ways to make as many evaluations.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;

use super::teacher::{self, Teacher};
use crate::error::NotFinite;
use crate::process::{Schedule, Spacing};
use crate::sampler::{Denoiser, Executor, Plan, Sampler, SamplerConfig};

/// The stock samplers that win at some step count.
const STOCK_RIVALS: [(Sampler, Spacing); 5] = [
    (Sampler::DpmMultistep2, Spacing::Trailing),
    (Sampler::Unipc, Spacing::Trailing),
    (Sampler::DpmMultistep3, Spacing::Karras),
    (Sampler::DpmMultistep3, Spacing::Logsnr),
    (Sampler::Ipndm, Spacing::Quadratic),
];

/// How a new solver did. A score is the mean PSNR against the accurate images of seeds that nothing was fitted on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SolverScores {
    /// The number of seeds that the means are over.
    pub seeds: usize,
    /// The new solver's score, in decibels.
    pub fitted_db: f64,
    /// The best other way to make as many evaluations: a stock sampler, or the solver in use.
    pub rival: String,
    /// The rival's score, in decibels.
    pub rival_db: f64,
    /// Where the solver was stored, if it won.
    pub path: Option<PathBuf>,
}

pub struct Rival {
    name: String,
    plan: Plan,
}

/// The stock samplers that can make exactly `steps` evaluations, and then the solver in use.
pub fn rivals(schedule: &Schedule, shape: [usize; 3], steps: usize, in_use: Option<&Plan>) -> Vec<Rival> {
    let stock = STOCK_RIVALS.into_iter().filter_map(|(sampler, spacing)| {
        let planned = SamplerConfig::stock(sampler, spacing, steps).plan(schedule, shape, None).ok()?;
        Some(Rival { name: format!("{sampler} ({spacing} spacing)"), plan: planned.plan })
    });
    let in_use = in_use.map(|plan| Rival { name: "the solver in use".into(), plan: plan.clone() });
    stock.chain(in_use).collect()
}

/// Scores the `fitted` plan and the best of the `rivals`, which is the last of several equals.
pub fn compare(
    denoiser: &mut dyn Denoiser,
    teacher: &Teacher,
    held_out: Range<usize>,
    fitted: &Plan,
    rivals: &[Rival],
) -> Result<SolverScores> {
    let mut score = |plan: &Plan| -> Result<f64> {
        let mut executor = Executor::new(plan, None, teacher.image_len(), held_out.len());
        let images = executor.run(denoiser, &mut teacher::generators(held_out.clone()), |_| Ok(()))?;
        Ok(teacher.mean_psnr(images, held_out.clone()))
    };
    let fitted_db = score(fitted)?;
    let mut scored_rivals = Vec::new();
    for rival in rivals {
        let rival_db = match score(&rival.plan) {
            // A stock sampler that diverges at so few steps has lost, which is no failure of the fit.
            Err(error) if error.is::<NotFinite>() => f64::MIN,
            result => result?,
        };
        scored_rivals.push((rival.name.clone(), rival_db));
    }
    let (rival, rival_db) = scored_rivals.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap_or_default();
    Ok(SolverScores { seeds: held_out.len(), fitted_db, rival, rival_db, path: None })
}
