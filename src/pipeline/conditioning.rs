//! From prompts to the denoiser's inputs, by way of the model's family.

use anyhow::Result;

use super::guided_denoiser::{Guidance, NegativeGuidance};
use super::networks::Variant;
use super::session::Session;
use crate::error::{Field, Message, require};
use crate::family::{Condition, Conditioning};

impl Session {
    /// Checks and tokenises a prompt, which an error calls `subject`.
    pub(crate) fn prepare(&mut self, prompt: Option<&str>, subject: impl Into<Message>) -> Result<Conditioning> {
        self.model.family.prepare(&Condition { prompt, subject: subject.into() }, &mut self.networks)
    }

    /// Runs the encoders on what [`Self::prepare`] made.
    pub(crate) fn encode(&mut self, prepared: &Conditioning) -> Result<Conditioning> {
        self.model.family.encode(prepared, &mut self.networks)
    }

    /// [`Self::encode`], going over to `f32` for the rest of the request if the result calls for that.
    fn encode_safely(&mut self, prepared: &Conditioning) -> Result<Conditioning> {
        let conditioning = self.encode(prepared)?;
        if self.switch_to_f32_for(&conditioning) { self.encode(prepared) } else { Ok(conditioning) }
    }

    /// Goes over to `f32` for the rest of the request if this conditioning calls for that, and says whether it did.
    pub(super) fn switch_to_f32_for(&mut self, conditioning: &Conditioning) -> bool {
        let is_half = !self.networks.variant().needs_f32 && self.networks.device().may_use_half();
        let switches = is_half && self.model.family.needs_f32(conditioning);
        if switches {
            self.progress().note("the text encoder's values are too large for half, so this request runs in f32");
            self.networks.select(Variant { needs_f32: true, ..self.networks.variant().clone() });
        }
        switches
    }

    /// `cfg_scale` is the one in use. Both prompts are checked before either is encoded.
    pub(crate) fn guidance(
        &mut self,
        prompt: Option<&str>,
        negative_prompt: Option<&str>,
        cfg_scale: Option<f64>,
    ) -> Result<Guidance> {
        require!(
            prompt.is_some() || !self.model.family.takes_prompt(),
            "this model takes a prompt; give one with ",
            Field::Prompt
        );
        let positive = self.prepare(prompt, Field::Prompt)?;
        let negative = self.prepare(negative_prompt, Field::NegativePrompt)?;
        let negative = match cfg_scale.filter(|&scale| scale > 1.0) {
            Some(scale) => Some(NegativeGuidance { conditioning: self.encode_safely(&negative)?, scale: scale as f32 }),
            None => {
                require!(
                    negative_prompt.is_none_or(str::is_empty),
                    Field::NegativePrompt,
                    " does nothing without guidance; give ",
                    Field::CfgScale,
                    " above 1"
                );
                None
            }
        };
        Ok(Guidance { conditioning: self.encode_safely(&positive)?, negative })
    }
}
