//! The public entry to tuning.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::guided_model::GuidedModel;
use super::options::SolverOptions;
use super::scoring::SolverScores;
use super::{solver, variance};
use crate::error::require;
use crate::pipeline::{Request, Session};
use crate::sampler::Sampler;

/// Learns the tables that let a model make better images in few steps: a solver, or reverse variances.
///
/// A table is stored in the model's folder, or in the cache if the model has no folder of its own. Later requests
/// find it there if they have the same weights, size, schedule and guidance scale.
///
/// ```no_run
/// use fewstep::{LoadOptions, Model, SolverOptions, Tuner};
///
/// let mut session = Model::load("my-model", LoadOptions::default())?.session()?;
/// let scores = Tuner::new(&mut session, &[], None)?.fit_solver(&SolverOptions::new(5))?;
/// println!("{:.1} dB, against {:.1} dB for {}", scores.fitted_db, scores.rival_db, scores.rival);
/// # anyhow::Ok(())
/// ```
pub struct Tuner<'a> {
    model: GuidedModel<'a>,
}

impl<'a> Tuner<'a> {
    /// Prepares to tune the session's model as it was loaded, whatever size or adapters a request has since asked for.
    ///
    /// A model that takes a prompt is tuned under up to 16 `prompts`, or under varied examples if there are none, and
    /// for `cfg_scale`, or else for its own scale. Blurring and consistency models are refused.
    pub fn new(session: &'a mut Session, prompts: &[String], cfg_scale: Option<f64>) -> Result<Self> {
        Self::for_request(session, prompts, &Request { cfg_scale, ..Default::default() })
    }

    /// [`Self::new`], with the guidance scale, the negative prompt, the clip skip, the syntax, and the control image
    /// and strength of `request`. Its other fields are not read.
    pub fn for_request(session: &'a mut Session, prompts: &[String], request: &Request) -> Result<Self> {
        request.check()?;
        session.select_own_variant();
        require!(
            session.model().defaults(Sampler::Auto).is_none_or(|defaults| defaults.only_timestep.is_none()),
            "this model makes its image in one step at one timestep, so it needs no tuning"
        );
        require!(
            session.model().schedule.config().blur.is_none(),
            "this model is of blurring diffusion, which has one sampler and nothing to tune"
        );
        require!(
            session.model().defaults(Sampler::Auto).is_none_or(|defaults| !defaults.sampler.is_for_distilled()),
            "this is a consistency model, which follows no trajectory that a solver could be fitted to; it needs no tuning"
        );
        Ok(Self { model: GuidedModel::new(session, prompts, request)? })
    }

    /// Fits a solver, and stores it if it beats the stock samplers and the solver in use on seeds that it has not seen.
    pub fn fit_solver(&mut self, options: &SolverOptions) -> Result<SolverScores> {
        solver::fit_and_store(&mut self.model, options)
    }

    /// Estimates what [`Variance::Analytic`](crate::Variance::Analytic) needs, and returns the path of its table.
    ///
    /// The estimate is made from the pictures in the folder `data`, or else from the model's own samples.
    pub fn estimate_variances(&mut self, data: Option<&Path>) -> Result<PathBuf> {
        variance::estimate_and_store(&mut self.model, data)
    }
}
