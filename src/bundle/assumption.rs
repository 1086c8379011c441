//! What a model's files leave open, and fewstep has had to guess.

use serde::{Deserialize, Serialize};

/// A guess, which is named on every run. Options that state the schedule replace the guesses about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Assumption {
    /// DDPM's noise levels.
    Betas,
    /// That the network predicts the noise.
    Prediction,
    /// A pipeline has lost its scheduler. No guess would be safe, so it runs only with options that replace that.
    MissingScheduler,
    /// That a graph whose timestep is an integer bears rounding.
    WholeTimesteps,
    /// The catalogue's settings for the model with this hub id, because the name is like it.
    KnownModel(String),
    /// That an adapter's alpha equals its rank.
    AdapterScale,
}

impl Assumption {
    pub fn is_about_schedule(&self) -> bool {
        matches!(self, Self::Betas | Self::Prediction | Self::MissingScheduler)
    }

    /// What was guessed, and how to say otherwise.
    pub fn note(&self) -> String {
        match self {
            Self::Betas | Self::MissingScheduler => "the model has no schedule, so DDPM's linear betas from 0.0001 to 0.02 are assumed where no option changes them; --scheduler-config states them, as do --beta-schedule, --beta-start and --beta-end together".into(),
            Self::Prediction => "the network is assumed to predict the noise (epsilon); --prediction states what it predicts".into(),
            Self::WholeTimesteps => "this graph takes whole timesteps, so fractional ones are rounded; export it with a float timestep for the best images".into(),
            Self::KnownModel(id) => format!("from its name, the model is assumed to take the settings of {id}; --steps, --sampler and --cfg-scale change them"),
            Self::AdapterScale => "the adapter has no adapter_config.json beside it, so its alpha is assumed to equal its rank; put that file there".into(),
        }
    }
}
