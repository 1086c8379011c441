//! From a prompt to each text encoder's chunks of tokens.

use anyhow::{Context, Result, ensure};

use crate::bundle::names::{TEXT_ENCODER, TOKENIZER};
use crate::bundle::{Text, TextEncoder};
use crate::checkpoint::embedding::Embedding;
use crate::error::{Field, invalid, message, require};
use crate::family::common::single_file::kind_of_context;
use crate::family::definition::{Condition, Encoders, Prepared, TokenisedPrompt};
use crate::family::prompt::{self, Chunker, CustomWord, Piece};

/// Far more than any prompt that fits; a longer one is refused before it is tokenised.
const LONGEST_PROMPT_BYTES: usize = 1 << 16;
/// The marks before and after a chunk's own tokens.
pub const END_MARKS: usize = 2;
/// People go up to about 2.
const LARGEST_WEIGHT: f64 = 100.0;

pub fn tokenise(condition: &Condition, text: &Text, encoders: &mut dyn Encoders) -> Result<Prepared> {
    check_options(condition, text)?;
    let pieces = pieces(condition, encoders)?;
    let mut prepared = Prepared::default();
    for (number, encoder) in text_encoders(text).into_iter().enumerate() {
        let mut vocabulary = Vocabulary { encoders, file: &encoder.tokenizer };
        let words = vocabulary.custom_words(condition.embeddings, number)?;
        let mut chunker = Chunker::new(text.tokens - END_MARKS, vocabulary.ids(",")?.first().copied());
        for piece in &pieces {
            let Piece::Text { text, weight } = piece else {
                chunker.end_chunk();
                continue;
            };
            let called = chunker.add(&vocabulary.ids(text)?, *weight as f32, &words.words);
            prepared.called_embeddings.extend(called.into_iter().map(|word| words.embeddings[word]));
        }
        let chunks = chunker.finish();
        let count: usize = chunks.iter().map(Vec::len).sum();
        let room = condition.most_chunks * (text.tokens - END_MARKS);
        require!(
            chunks.len() <= condition.most_chunks,
            condition.subject.clone(),
            " has {count} tokens in ",
            chunks.len().to_string(),
            " chunks, but may have {room} in ",
            condition.most_chunks.to_string(),
            "; shorten it"
        );
        let [start_id, end_id] = vocabulary.end_marks()?;
        let clip_skip = condition.clip_skip.unwrap_or(encoder.clip_skip);
        prepared.chunks = prepared.chunks.max(chunks.len());
        prepared.prompts.push(TokenisedPrompt { encoder, chunks, start_id, end_id, clip_skip });
    }
    Ok(prepared)
}

/// Those that the manifest lists, or else the one that it implies.
fn text_encoders(text: &Text) -> Vec<TextEncoder> {
    if !text.encoders.is_empty() {
        return text.encoders.clone();
    }
    vec![TextEncoder {
        component: TEXT_ENCODER.into(),
        tokenizer: TOKENIZER.into(),
        pad_id: text.pad_id,
        width: text.width,
        layers: 1,
        least_clip_skip: 1,
        clip_skip: 1,
    }]
}

fn check_options(condition: &Condition, text: &Text) -> Result<()> {
    const FIXED: &str = " needs a text encoder that this release has exported from a checkpoint, and this one is from an earlier release or an ONNX graph; use the model's checkpoint";
    if text.encoders.is_empty() {
        require!(condition.clip_skip.is_none_or(|skip| skip == 1), Field::ClipSkip, FIXED);
        require!(condition.embeddings.is_empty(), Field::Embeddings, FIXED);
    }
    for TextEncoder { layers, least_clip_skip, .. } in &text.encoders {
        let Some(skip) = condition.clip_skip else { break };
        let is_in_range = (*least_clip_skip..=*layers).contains(&skip);
        require!(
            is_in_range,
            Field::ClipSkip,
            " is {skip}, but this model's text encoder takes {least_clip_skip} to {layers}"
        );
    }
    condition.embeddings.iter().try_for_each(|embedding| check_fits(embedding, text))
}

fn check_fits(embedding: &Embedding, text: &Text) -> Result<()> {
    let name = &embedding.names[0];
    let own: Vec<usize> = embedding.vectors.iter().map(|vectors| vectors.width).collect();
    let wanted: Vec<usize> = text.encoders.iter().map(|encoder| encoder.width).collect();
    let kind = |widths: &[usize]| format!("{} (widths {widths:?})", kind_of_context(widths[0], widths.len() > 1));
    ensure!(
        own == wanted,
        message!(
            Field::Embeddings,
            " {name} is for ",
            kind(&own),
            ", but the model is ",
            kind(&wanted),
            "; use one that was made for that"
        )
    );
    let count = embedding.vectors[0].count();
    let room = text.tokens - END_MARKS;
    ensure!(count <= room, message!(Field::Embeddings, " {name} has {count} vectors, but a chunk has room for {room}"));
    Ok(())
}

fn pieces(condition: &Condition, encoders: &dyn Encoders) -> Result<Vec<Piece>> {
    let text = condition.prompt.unwrap_or_default();
    let subject = || condition.subject.clone();
    let bytes = text.len();
    require!(
        bytes <= LONGEST_PROMPT_BYTES,
        subject(),
        " has {bytes} bytes, but may have {LONGEST_PROMPT_BYTES}; shorten it"
    );
    if condition.is_plain {
        return Ok(vec![Piece::Text { text: text.into(), weight: 1.0 }]);
    }
    let remedy = || message!("; correct it, or have brackets read as text with ", Field::PlainPrompt);
    let pieces = prompt::parse(text)
        .map_err(|weight| invalid!(subject(), " has the weight `{weight}`, which is no number", remedy()))?;
    for piece in &pieces {
        let Piece::Text { weight, .. } = piece else { continue };
        let is_in_range = weight.abs() <= LARGEST_WEIGHT;
        require!(
            is_in_range,
            subject(),
            " has weights that come to {weight:.0}, which is beyond {LARGEST_WEIGHT}",
            remedy()
        );
    }
    if let Some(schedule) = prompt::schedule_in(text) {
        encoders.progress().note(message!(
            subject(),
            " has `{schedule}`; fewstep does not change a prompt between steps, so that is read as words of less weight"
        ));
    }
    Ok(pieces)
}

/// One tokenizer of a bundle.
struct Vocabulary<'a> {
    encoders: &'a mut dyn Encoders,
    file: &'a str,
}

/// A word for each name of each embedding.
#[derive(Default)]
struct CustomWords {
    words: Vec<CustomWord>,
    /// The number of each word's embedding.
    embeddings: Vec<usize>,
}

impl Vocabulary<'_> {
    /// Without the end marks.
    fn ids(&mut self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encoders.tokenise(self.file, text)?;
        Ok(ids.get(1..ids.len().saturating_sub(1)).unwrap_or_default().into())
    }

    fn end_marks(&mut self) -> Result<[u32; END_MARKS]> {
        let ids = self.encoders.tokenise(self.file, "")?;
        ids.try_into()
            .ok()
            .with_context(|| format!("{} does not mark the two ends of a prompt, as CLIP's does", self.file))
    }

    /// For the text encoder of this number.
    fn custom_words(&mut self, embeddings: &[Embedding], encoder: usize) -> Result<CustomWords> {
        let mut custom = CustomWords::default();
        for (number, embedding) in embeddings.iter().enumerate() {
            let own = &embedding.vectors[encoder];
            for name in &embedding.names {
                let vectors = own.values.chunks_exact(own.width).map(Into::into).collect();
                custom.words.push(CustomWord { ids: self.ids(name)?, vectors });
                custom.embeddings.push(number);
            }
        }
        Ok(custom)
    }
}
