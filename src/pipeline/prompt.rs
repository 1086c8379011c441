//! From a prompt to what the denoiser attends to.

use anyhow::Result;

use super::{Guidance, Pipeline};
use crate::Sampler;
use crate::bundle::Role;
use crate::error::require;

/// Far more than any prompt that fits; a longer one is refused before it is tokenised.
const MOST_BYTES: usize = 1 << 16;
/// A context comes from a norm, so its values are of the order of 1, with a few at some tens. The denoiser's layers
/// are chosen for that. Values past this can make cross-attention too sharp for 16 bits.
const LARGEST_USUAL_CONTEXT: f32 = 128.0;

#[cfg(feature = "text")]
pub type Tokenizer = tokenizers::Tokenizer;
#[cfg(not(feature = "text"))]
pub type Tokenizer = std::convert::Infallible;

impl Pipeline {
    #[cfg(feature = "text")]
    fn tokenise(&mut self, text: &str) -> Result<Vec<u32>> {
        let (file, denoiser) = (crate::bundle::TOKENIZER, self.networks.bundle.denoiser());
        let damaged = |error| anyhow::anyhow!("{} ({error})", denoiser.damaged(file));
        let tokenizer = match self.tokenizer.take() {
            Some(tokenizer) => tokenizer,
            None => Tokenizer::from_file(denoiser.folder.join(file)).map_err(damaged)?,
        };
        Ok(self.tokenizer.insert(tokenizer).encode_fast(text, true).map_err(damaged)?.get_ids().into())
    }

    #[cfg(not(feature = "text"))]
    fn tokenise(&mut self, _text: &str) -> Result<Vec<u32>> {
        self.tokenizer = None;
        anyhow::bail!("this model takes a prompt, and this fewstep was built without the `text` feature")
    }

    /// A prompt's ids, padded. `subject` is what an error calls it.
    pub(crate) fn token_ids(&mut self, text: &str, subject: &str) -> Result<Vec<u32>> {
        let settings = self.manifest().text.as_ref().map(|text| (text.tokens, text.pad_id));
        let (length, pad_id) = settings.ok_or_else(|| {
            crate::InvalidRequest(format!("{subject} needs a model that takes a prompt, which this one does not"))
        })?;
        require!(
            text.len() <= MOST_BYTES,
            "{subject} has {} bytes, but this model reads {} tokens; shorten it",
            text.len(),
            length - 2
        );
        let mut ids = self.tokenise(text)?;
        require!(
            ids.len() <= length,
            "{subject} has {} tokens, but this model reads {}; shorten it",
            ids.len() - 2,
            length - 2
        );
        ids.resize(length, pad_id);
        Ok(ids)
    }

    pub(crate) fn context(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        self.networks.run(Role::Text, self.sample_shape(), &ids.iter().map(|&id| id as f32).collect::<Vec<_>>())
    }

    /// [`Self::context`], with all networks widened first if it is out of the ordinary.
    fn checked_context(&mut self, ids: &[u32]) -> Result<Vec<f32>> {
        let context = self.context(ids)?;
        if context.iter().any(|value| value.abs() > LARGEST_USUAL_CONTEXT) && self.networks.widen() {
            return self.context(ids);
        }
        Ok(context)
    }

    /// The guidance scale in use, if the model takes a prompt. Up to 1 there is no guidance, as in diffusers.
    pub(crate) fn cfg_scale(&self, wanted: Option<f64>, sampler: Sampler) -> Result<Option<f64>> {
        let own = self.manifest().text.as_ref().map(|_| self.defaults(sampler).unwrap_or_default().cfg_scale);
        require!(
            wanted.is_none() || own.is_some(),
            "--cfg-scale needs a model that takes a prompt, which this one does not"
        );
        let scale = wanted.or(own);
        require!(
            scale.is_none_or(|scale| (0.0..=100.0).contains(&scale)),
            "--cfg-scale is {}, but must be from 0 to 100",
            scale.unwrap_or_default()
        );
        Ok(scale.map(|scale| scale.max(1.0)))
    }

    pub(crate) fn guidance(
        &mut self,
        [prompt, negative]: [Option<&str>; 2],
        scale: Option<f64>,
    ) -> Result<Option<Guidance>> {
        require!(prompt.is_some() || scale.is_none(), "this model takes a prompt; give one with --prompt");
        let prompt = prompt.map(|text| self.token_ids(text, "--prompt")).transpose()?;
        let scale = scale.filter(|&scale| scale > 1.0);
        let ids = negative.or(scale.map(|_| "")).map(|text| self.token_ids(text, "--negative-prompt")).transpose()?;
        require!(
            scale.is_some() || negative.is_none_or(str::is_empty),
            "--negative-prompt does nothing without guidance; give --cfg-scale above 1"
        );
        let Some(prompt) = prompt else { return Ok(None) };
        let negative =
            ids.zip(scale).map(|(ids, scale)| self.checked_context(&ids).map(|context| (context, scale as f32)));
        Ok(Some(Guidance { negative: negative.transpose()?, prompt: self.checked_context(&prompt)? }))
    }
}
