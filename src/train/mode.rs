//! Which weights a run trains. The options are turned into this once.

use anyhow::Result;

use super::options::Training;
use crate::bundle::names::head_output;
use crate::error::{Field, Message, require};
use crate::family::Family;
use crate::sampler::Variance;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// All the weights of a trained model.
    AllWeights,
    /// All the weights of a new network.
    FromScratch,
    /// An adapter, on weights that stay as they are.
    Lora { rank: usize },
    /// A new head, on a network that stays as it is.
    VarianceHead(Variance),
}

impl Mode {
    /// What the options ask for, before the model is known.
    pub fn requested(training: &Training) -> Result<Self> {
        require!(
            training.variance != Some(Variance::Analytic),
            Field::Variance,
            " analytic is estimated, not trained; use ",
            Field::TuneVariance
        );
        let asked = [
            training.lora_rank.map(|rank| Self::Lora { rank }),
            training.from_scratch.as_ref().map(|_| Self::FromScratch),
            training.variance.map(Self::VarianceHead),
        ];
        let mut asked = asked.into_iter().flatten();
        let mode = asked.next().unwrap_or(Self::AllWeights);
        require!(
            asked.next().is_none(),
            "give only one of ",
            Message::list(&[Field::LoraRank, Field::FromScratch, Field::Variance])
        );
        Ok(mode)
    }

    /// A family that is too large to train whole gets an adapter.
    pub fn for_family(self, family: &dyn Family) -> Self {
        match family.lora_rank() {
            Some(rank) if self == Self::AllWeights => Self::Lora { rank },
            _ => self,
        }
    }

    pub fn lora_rank(self) -> Option<usize> {
        if let Self::Lora { rank } = self { Some(rank) } else { None }
    }

    pub fn head(self) -> Option<Variance> {
        if let Self::VarianceHead(head) = self { Some(head) } else { None }
    }

    /// Whether the denoiser's tensor of this name gets a gradient.
    pub fn trains(self, tensor: &str, family: &dyn Family) -> bool {
        match self {
            Self::VarianceHead(head) => tensor.starts_with(&head_output(head)),
            _ => family.is_trained(tensor),
        }
    }

    /// Weights that start anew bear a higher rate than trained ones.
    pub fn usual_learning_rate(self) -> f64 {
        if self == Self::AllWeights { 1e-4 } else { 1e-3 }
    }
}
