//! CLIP's tokenizer, from either of the forms that checkpoints hold it in, as one `tokenizer.json`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::bundle::files;

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
/// What CLIP takes for a word.
const WORD: &str = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

pub struct TokenizerFiles {
    /// `tokenizer.json`, or `vocab.json` and `merges.txt`.
    pub vocabulary: Vec<PathBuf>,
    /// Those of `special_tokens_map.json` and `tokenizer_config.json` that exist.
    pub settings: Vec<PathBuf>,
}

pub struct Tokenizer {
    pub json: Value,
    pub pad_id: u32,
    /// The length that prompts are padded to, where the settings give one.
    pub length: Option<usize>,
}

pub fn read(files: &TokenizerFiles) -> Result<Tokenizer> {
    let mut settings = Map::new();
    for path in &files.settings {
        // The map of special tokens wins, as it does in transformers unless the added tokens are listed.
        let fields = files::read_json(path)?;
        let wins = settings.is_empty() || fields.contains_key("added_tokens_decoder");
        let fields =
            fields.into_iter().filter(|(name, value)| !value.is_null() && (wins || !settings.contains_key(name)));
        settings.extend(fields.collect::<Vec<_>>());
    }
    let mut json = match &files.vocabulary[..] {
        [vocab, merges] => from_merges(files::read_json(vocab)?, &files::read_text(merges)?),
        whole => files::read_json(&whole[0])?.into(),
    };
    (json["padding"], json["truncation"]) = (Value::Null, Value::Null);
    let pad = settings
        .get("pad_token")
        .map(|token| token.get("content").unwrap_or(token))
        .and_then(Value::as_str)
        .unwrap_or(END);
    let mut added: Vec<Value> = json["added_tokens"].as_array().cloned().unwrap_or_default();
    let listed = settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten();
    let listed = listed.filter_map(|(id, token)| Some((token["content"].as_str()?, id.parse().ok()?)));
    // transformers makes the pad token special, which changes how Stable Diffusion 2 reads a `!`.
    let special =
        [START, END, pad].into_iter().filter_map(|token| Some((token, json["model"]["vocab"][token].as_u64()?)));
    for (content, id) in special.chain(listed) {
        if added.iter().all(|token| token["content"] != content) {
            added.push(json!({"id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true}));
        }
    }
    let pad_id =
        added.iter().find(|token| token["content"] == pad).and_then(|token| token["id"].as_u64()?.try_into().ok());
    let pad_id =
        pad_id.with_context(|| format!("the pad token `{pad}` is not in {}", files.vocabulary[0].display()))?;
    json["added_tokens"] = added.into();
    Ok(Tokenizer {
        json,
        pad_id,
        length: settings.get("model_max_length").and_then(Value::as_u64).map(|length| length as usize),
    })
}

fn from_merges(vocab: Map<String, Value>, merges: &str) -> Value {
    let merges: Vec<&str> =
        merges.lines().map(str::trim_end).filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let [start, end] = [START, END].map(|token| json!([token, vocab.get(token)]));
    json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": [
            {"type": "NFC"}, {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}, {"type": "Lowercase"},
        ]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": WORD}, "behavior": "Removed", "invert": true},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
        ]},
        "post_processor": {"type": "RobertaProcessing", "cls": start, "sep": end, "trim_offsets": false, "add_prefix_space": false},
        "model": {"type": "BPE", "unk_token": END, "continuing_subword_prefix": "", "end_of_word_suffix": "</w>", "vocab": vocab, "merges": merges},
    })
}
