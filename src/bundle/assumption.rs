//! What a model's files leave open, and fewstep has had to guess.

use serde::{Deserialize, Serialize};

use crate::error::{Field, Message, message};
use crate::process::Prediction;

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
    /// A single file has no autoencoder, or one that holds NaN. It runs only with another.
    MissingAutoencoder,
    /// That a graph whose timestep is an integer bears rounding.
    WholeTimesteps,
    /// The catalogue's settings for the model with this hub id, because the name is like it.
    KnownModel(String),
    /// The same, because its networks and its scheduler are configured as that model's are.
    KnownShape(String),
    /// That a single file is an ordinary model of this kind, and not a distillation with the same tensors.
    BaseModel(String),
    /// What the network predicts, as one evaluation has shown.
    ProbedPrediction(Prediction),
    /// That an adapter's alpha equals its rank.
    AdapterScale,
}

impl Assumption {
    pub fn is_about_schedule(&self) -> bool {
        matches!(self, Self::Betas | Self::Prediction | Self::MissingScheduler)
    }

    /// What was guessed, and how to say otherwise.
    pub fn note(&self) -> Message {
        match self {
            Self::Betas | Self::MissingScheduler => message!(
                "the model has no schedule, so DDPM's linear betas from 0.0001 to 0.02 are assumed where no option changes them; ",
                Field::SchedulerConfig,
                " states them, as do ",
                Self::beta_fields(),
                " together"
            ),
            Self::Prediction => message!(
                "the network is assumed to predict the noise (epsilon); ",
                Field::Prediction,
                " states what it predicts"
            ),
            Self::MissingAutoencoder => {
                message!("the file has no autoencoder, or one that holds NaN; name another with ", Field::Vae)
            }
            Self::WholeTimesteps => message!(
                "this graph takes whole timesteps, so fractional ones are rounded; export it with a float timestep for the best images"
            ),
            Self::KnownModel(id) => message!(
                "from its name, the model is assumed to take the settings of {id}; ",
                Message::list(&[Field::Steps, Field::Sampler, Field::CfgScale, Field::Width, Field::Height]),
                " change them"
            ),
            Self::KnownShape(id) => message!(
                "from the shape of its networks, the model is assumed to take the settings of {id}; ",
                Message::list(&[Field::Steps, Field::Sampler, Field::CfgScale]),
                " change them"
            ),
            Self::BaseModel(kind) => message!(
                "a single file holds no settings, so this is assumed to be a base model of {kind}; if it is a Turbo, Lightning, Hyper or LCM model, give the ",
                Message::list(&[Field::Steps, Field::Sampler, Field::CfgScale]),
                " that its author names"
            ),
            Self::ProbedPrediction(prediction) => message!(
                "the file does not say what its network predicts; from one evaluation, {prediction} is assumed, and ",
                Field::Prediction,
                " states it"
            ),
            Self::AdapterScale => message!(
                "the adapter has no adapter_config.json beside it, so its alpha is assumed to equal its rank; put that file there"
            ),
        }
    }

    /// The fields that together state the noise levels.
    pub fn beta_fields() -> Message {
        Message::list(&[Field::BetaSchedule, Field::BetaStart, Field::BetaEnd])
    }
}
