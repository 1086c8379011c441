//! What a user has chosen in exporting a bundle.

use serde::{Deserialize, Serialize};

use crate::sampler::Sampler;

/// Settings that count as given wherever a request leaves them open. Start from `Preset::default()`, since fields may be
/// added.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Preset {
    /// The images' width in pixels.
    pub width: Option<usize>,
    /// Their height.
    pub height: Option<usize>,
    /// The evaluations for each image.
    pub steps: Option<usize>,
    /// The way from noise to image.
    pub sampler: Option<Sampler>,
    /// The guidance scale.
    pub cfg_scale: Option<f64>,
}

impl Preset {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// These settings, and `earlier`'s where they are open.
    pub(crate) fn or(&self, earlier: &Self) -> Self {
        Self {
            width: self.width.or(earlier.width),
            height: self.height.or(earlier.height),
            steps: self.steps.or(earlier.steps),
            sampler: self.sampler.or(earlier.sampler),
            cfg_scale: self.cfg_scale.or(earlier.cfg_scale),
        }
    }
}

/// What a bundle without weights has packs for.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OnlyPacked {
    /// The names of the instruction sets.
    pub instructions: Vec<String>,
    /// The names of the precisions. The first is its default.
    pub precisions: Vec<String>,
}
