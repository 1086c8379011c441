//! From prompts to the denoiser's inputs, by way of the model's family.

use std::sync::Arc;

use anyhow::Result;

use super::guided_denoiser::{Guidance, NegativeGuidance};
use super::lora_tags;
use super::networks::Variant;
use super::request::Request;
use super::session::Session;
use crate::bundle::Input;
use crate::bundle::names::{CONTEXT, GUIDANCE};
use crate::error::{Field, Message, invalid, message, require};
use crate::family::{Condition, Conditioning, Prepared};

/// That is 4,800 of CLIP's tokens.
const MOST_CHUNKS: usize = 64;
/// The longest context that shorter ones are repeated to, in chunks. It serves any two prompts of up to five.
const MOST_REPEATED_CHUNKS: usize = 20;

const NEEDS_PROMPT: &str = " needs a model that takes a prompt, which this one does not";

/// A request's prompts, checked and tokenised.
pub struct PreparedPrompts {
    /// Each is guided against the one negative prompt.
    positives: Vec<Prepared>,
    negative: Option<Prepared>,
    cfg_scale: Option<f64>,
}

impl Session {
    /// Checks and tokenises a caption, which is plain text of one chunk, and which an error calls `subject`.
    pub(crate) fn prepare(&mut self, caption: Option<&str>, subject: impl Into<Message>) -> Result<Prepared> {
        let model = Arc::clone(&self.model);
        let [_, height, width] = self.image_shape();
        let condition = Condition {
            prompt: caption,
            subject: subject.into(),
            is_negative: false,
            is_plain: true,
            most_chunks: 1,
            clip_skip: None,
            embeddings: &model.embeddings,
            cfg_scale: model.cfg_scale(None, Default::default())?,
            image_size: [height, width],
        };
        model.family.prepare(&condition, &mut self.networks)
    }

    /// Runs the encoders on what [`Self::prepare`] made.
    pub(crate) fn encode(&mut self, prepared: &Prepared) -> Result<Conditioning> {
        self.model.family.encode(prepared, &mut self.networks)
    }

    /// [`Self::encode`], going over to `f32` for the rest of the request if the result calls for that.
    fn encode_safely(&mut self, prepared: &Prepared) -> Result<Conditioning> {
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

    /// Checks and tokenises `prompts`, which take the place of the request's own. `cfg_scale` is the one in use.
    pub(crate) fn prepare_prompts(
        &mut self,
        prompts: &[Option<&str>],
        request: &Request,
        cfg_scale: Option<f64>,
    ) -> Result<PreparedPrompts> {
        let model = Arc::clone(&self.model);
        let takes_prompt = model.family.takes_prompt();
        require!(!takes_prompt || !prompts.contains(&None), "this model takes a prompt; give one with ", Field::Prompt);
        require!(takes_prompt || request.clip_skip.is_none(), Field::ClipSkip, NEEDS_PROMPT);
        require!(takes_prompt || !request.plain_prompt, Field::PlainPrompt, NEEDS_PROMPT);
        let [_, height, width] = self.image_shape();
        let mut prepare = |prompt: Option<&str>, field: Field| {
            if let Some(tag) =
                prompt.filter(|_| !request.plain_prompt).and_then(|text| lora_tags::split(text).tags.pop())
            {
                return Err(invalid!(
                    field,
                    " has <lora:{tag}>, which has no effect there; name the adapter with ",
                    Field::Lora
                ));
            }
            let condition = Condition {
                prompt,
                subject: field.into(),
                is_negative: field == Field::NegativePrompt,
                is_plain: request.plain_prompt,
                most_chunks: MOST_CHUNKS,
                clip_skip: request.clip_skip,
                embeddings: &model.embeddings,
                cfg_scale,
                image_size: [height, width],
            };
            model.family.prepare(&condition, &mut self.networks)
        };
        let positives = prompts.iter().map(|&prompt| prepare(prompt, Field::Prompt)).collect::<Result<_>>()?;
        let negative = prepare(request.negative_prompt.as_deref(), Field::NegativePrompt)?;
        let negative = self.is_guided(request, cfg_scale)?.then_some(negative);
        Ok(PreparedPrompts { positives, negative, cfg_scale })
    }

    /// Whether each step runs under the negative prompt too. Fails if that would then be ignored.
    fn is_guided(&self, request: &Request, cfg_scale: Option<f64>) -> Result<bool> {
        let has_negative = request.negative_prompt.as_ref().is_some_and(|negative| !negative.is_empty());
        if self.manifest().denoiser_input(GUIDANCE).is_some() {
            require!(
                !has_negative,
                Field::NegativePrompt,
                " does nothing for a model that has its guidance built in; leave it out"
            );
            return Ok(false);
        }
        let is_guided = cfg_scale.is_some_and(|scale| scale > 1.0);
        require!(
            is_guided || !has_negative,
            Field::NegativePrompt,
            " does nothing without guidance; give ",
            Field::CfgScale,
            " above 1"
        );
        Ok(is_guided)
    }

    /// A guidance for each of the positive prompts, with the `shared` inputs in all. This selects the denoiser that
    /// takes contexts of their length.
    pub(crate) fn guidances(&mut self, mut prompts: PreparedPrompts, shared: &Conditioning) -> Result<Vec<Guidance>> {
        self.note_uncalled_embeddings(&prompts);
        let chunks = self.common_chunks(prompts.positives.iter_mut().chain(&mut prompts.negative).collect());
        self.networks.select(Variant { chunks, ..self.networks.variant().clone() });
        let mut encode = |prepared: &Prepared| -> Result<Conditioning> {
            let mut conditioning = self.encode_safely(prepared)?;
            for context in conditioning.iter_mut().filter(|input| input.name == CONTEXT) {
                *context = Input::floats(CONTEXT, context.values.to_floats().repeat(chunks / prepared.chunks.max(1)));
            }
            conditioning.extend_from_slice(shared);
            Ok(conditioning)
        };
        let scale = prompts.cfg_scale.unwrap_or(1.0) as f32;
        let negative = prompts.negative.as_ref().map(&mut encode).transpose()?;
        let guidance = |positive: &Prepared| {
            let negative = negative.clone().map(|conditioning| NegativeGuidance { conditioning, scale });
            Ok(Guidance { conditioning: encode(positive)?, negative })
        };
        prompts.positives.iter().map(guidance).collect()
    }

    /// One network takes contexts of one length. Repeating a context changes no result of attention, so that length is
    /// the least that each prompt's divides. Where that is too long, prompts are padded until they divide the longest.
    fn common_chunks(&self, mut prompts: Vec<&mut Prepared>) -> usize {
        let longest = prompts.iter().map(|prepared| prepared.chunks).max().unwrap_or(1).max(1);
        let suits_all = |&chunks: &usize| prompts.iter().all(|prepared| chunks.is_multiple_of(prepared.chunks.max(1)));
        if let Some(chunks) = (longest..=longest.max(MOST_REPEATED_CHUNKS)).find(suits_all) {
            return chunks;
        }
        self.progress().note("the prompts are long and of unlike lengths, so the shorter is padded with empty chunks");
        for prepared in &mut prompts {
            prepared.chunks =
                (prepared.chunks.max(1)..).find(|&chunks| longest.is_multiple_of(chunks)).unwrap_or(longest);
        }
        longest
    }

    fn note_uncalled_embeddings(&self, prompts: &PreparedPrompts) {
        let all = || prompts.positives.iter().chain(&prompts.negative);
        for (number, embedding) in self.model.embeddings.iter().enumerate() {
            if !all().any(|prepared| prepared.called_embeddings.contains(&number)) {
                let name = &embedding.names[0];
                self.progress()
                    .note(message!(Field::Embeddings, " has no effect unless a prompt has its name, `{name}`"));
            }
        }
    }
}
