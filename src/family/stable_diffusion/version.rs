//! What differs between Stable Diffusion's two families.

use crate::bundle::names::{SECOND_TEXT_ENCODER, SECOND_TOKENIZER, TEXT_ENCODER, TOKENIZER};
use crate::family::common::clip::Reading;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    /// Versions 1 and 2, with one text encoder.
    Classic,
    Xl,
}

/// The part that a text encoder plays.
#[derive(Clone, Copy)]
pub struct Role {
    pub component: &'static str,
    pub tokenizer: &'static str,
    /// What the names of its two folders end in, in diffusers' layout.
    pub folder_suffix: &'static str,
    /// What its keys start with in a single file, as the original code and as stable-diffusion.cpp write it.
    pub prefixes: &'static [&'static str],
    pub reading: Reading,
}

impl Version {
    pub fn roles(self) -> &'static [Role] {
        const ONLY: Role = Role {
            component: TEXT_ENCODER,
            tokenizer: TOKENIZER,
            folder_suffix: "",
            prefixes: &["cond_stage_model.", "conditioner.embedders.0.", "text_encoders.clip_l."],
            reading: Reading::Normalised,
        };
        const SECOND: Role = Role {
            component: SECOND_TEXT_ENCODER,
            tokenizer: SECOND_TOKENIZER,
            folder_suffix: "_2",
            prefixes: &["conditioner.embedders.1.", "cond_stage_model.1.", "text_encoders.clip_g."],
            reading: Reading::HiddenAndProjected,
        };
        match self {
            Self::Classic => &[ONLY],
            Self::Xl => &[Role { reading: Reading::Hidden, ..ONLY }, SECOND],
        }
    }

    pub fn latent_scale(self) -> f32 {
        match self {
            Self::Classic => 0.18215,
            Self::Xl => 0.13025,
        }
    }
}
