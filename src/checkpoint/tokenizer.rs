//! CLIP's tokenizer, from either of the forms that checkpoints hold it in, as one `tokenizer.json`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::config::{fields_of, set_fields};
use super::lookup::Checkpoint;
use crate::files;

const START: &str = "<|startoftext|>";
pub const END: &str = "<|endoftext|>";
/// What CLIP takes for a word.
const WORD: &str = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

pub struct TokenizerFiles {
    vocabulary: Vocabulary,
    /// `tokenizer_config.json`.
    config: Option<PathBuf>,
    /// `special_tokens_map.json` and `added_tokens.json`, which count only if the config lists no added tokens.
    special_tokens: Option<PathBuf>,
    added_tokens: Option<PathBuf>,
}

enum Vocabulary {
    /// `tokenizer.json`.
    Whole(PathBuf),
    Split {
        vocab: PathBuf,
        merges: PathBuf,
    },
}

impl TokenizerFiles {
    /// The files in one of a checkpoint's folders.
    pub fn locate(checkpoint: &Checkpoint, folder: &str) -> Result<Self> {
        let name = |file: &str| format!("{folder}/{file}");
        let vocabulary = match checkpoint.find(&name("tokenizer.json"))? {
            Some(whole) => Vocabulary::Whole(whole),
            None => Vocabulary::Split {
                vocab: checkpoint.require(&name("vocab.json"))?,
                merges: checkpoint.require(&name("merges.txt"))?,
            },
        };
        let config = name("tokenizer_config.json");
        let special_tokens = name("special_tokens_map.json");
        checkpoint.find_usual(&[&config, &special_tokens])?;
        Ok(Self {
            vocabulary,
            config: checkpoint.find(&config)?,
            special_tokens: checkpoint.find(&special_tokens)?,
            added_tokens: checkpoint.find_rare(&name("added_tokens.json"))?,
        })
    }
}

pub struct Tokenizer {
    pub json: Value,
    pub pad_id: u32,
    /// The length that prompts are padded to, where the settings give one.
    pub length: Option<usize>,
}

/// The settings that name special tokens, in the order that transformers adds those.
const SPECIAL_FIELDS: [&str; 9] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
    "additional_special_tokens",
    "extra_special_tokens",
];

/// A token that is found in a prompt before it is cut into words, such as a concept that was trained into the model.
#[derive(Clone, Deserialize, Serialize)]
struct AddedToken {
    content: String,
    #[serde(default)]
    id: u64,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    /// Whether it is found in any letter case. By default, those that are not special are.
    normalized: Option<bool>,
    #[serde(default)]
    special: bool,
}

impl AddedToken {
    /// From a token's text, or from its fields.
    fn parse(token: &Value) -> Result<Self> {
        let fields = if token.is_string() { json!({"content": token}) } else { token.clone() };
        serde_json::from_value(fields).with_context(|| format!("{token} is not a token"))
    }
}

pub fn read(files: &TokenizerFiles) -> Result<Tokenizer> {
    let json = match &files.vocabulary {
        Vocabulary::Split { vocab, merges } => from_merges(files::read_json(vocab)?, &files::read_text(merges)?),
        Vocabulary::Whole(whole) => files::read_json(whole)?.into(),
    };
    let (Vocabulary::Whole(path) | Vocabulary::Split { vocab: path, .. }) = &files.vocabulary;
    let read = |path: &Option<PathBuf>| path.as_deref().map_or(Ok(Map::new()), |path| set_fields(path, &[]));
    let mut settings = read(&files.config)?;
    let mut ids = Map::new();
    if !settings.contains_key("added_tokens_decoder") {
        settings.extend(read(&files.special_tokens)?);
        ids = read(&files.added_tokens)?;
    }
    finish(json, settings, &ids)
        .with_context(|| format!("cannot use the tokenizer in {}", files::parent(path).display()))
}

/// OpenAI's own vocabulary, for checkpoints that come without one.
pub fn built_in(pad_token: &str) -> Result<Tokenizer> {
    const MERGES: &str = include_str!("../../models/clip/merges.txt");
    // A byte that is a printable letter of Latin-1 stands for itself, and the other 68 for the letters from U+100 on.
    let bytes = ('!'..='~').chain('¡'..='¬').chain('®'..='ÿ').chain('\u{100}'..'\u{144}');
    let tokens = (bytes.clone().map(String::from))
        .chain(bytes.map(|byte| format!("{byte}</w>")))
        .chain(MERGES.lines().map(|pair| pair.replace(' ', "")))
        .chain([START.into(), END.into()]);
    let vocab = tokens.zip(0..).map(|(token, id): (String, u32)| (token, id.into())).collect();
    finish(from_merges(vocab, MERGES), fields_of(json!({"pad_token": pad_token})), &Map::new())
}

/// Adds the tokens that the settings name. `ids` is the contents of `added_tokens.json`.
fn finish(mut json: Value, mut settings: Map<String, Value>, ids: &Map<String, Value>) -> Result<Tokenizer> {
    let pad = AddedToken::parse(settings.entry("pad_token").or_insert(END.into()))?.content;
    let added = added_tokens(&json, &settings, ids)?;
    let pad_id = added.iter().find(|token| token.content == pad).and_then(|token| token.id.try_into().ok());
    json["added_tokens"] = serde_json::to_value(added)?;
    json["padding"] = Value::Null;
    json["truncation"] = Value::Null;
    Ok(Tokenizer {
        json,
        pad_id: pad_id.context("its pad token has no id")?,
        length: settings.get("model_max_length").and_then(Value::as_u64).map(|length| length as usize),
    })
}

/// The added tokens in the order of their ids. `ids` is the contents of `added_tokens.json`.
fn added_tokens(tokenizer: &Value, settings: &Map<String, Value>, ids: &Map<String, Value>) -> Result<Vec<AddedToken>> {
    let special = special_tokens(settings)?;
    let mut listed = BTreeMap::new();
    for (content, id) in ids {
        let id = id.as_u64().with_context(|| format!("the id of `{content}` is {id}"))?;
        // In this form, transformers finds an additional special token in any letter case, as it does a plain one.
        let has_role =
            SPECIAL_FIELDS.iter().filter(|field| field.ends_with("_token")).filter_map(|&field| settings.get(field));
        let is_special = has_role.map(|token| token.get("content").unwrap_or(token)).any(|text| text == content)
            || [START, END].contains(&content.as_str());
        listed.insert(id, AddedToken { special: is_special, ..AddedToken::parse(&json!(content))? });
    }
    for token in tokenizer["added_tokens"].as_array().into_iter().flatten() {
        let token = AddedToken::parse(token)?;
        listed.insert(token.id, token);
    }
    for (id, token) in settings.get("added_tokens_decoder").and_then(Value::as_object).into_iter().flatten() {
        listed.insert(id.parse().with_context(|| format!("`{id}` is not a token's id"))?, AddedToken::parse(token)?);
    }

    // The tokenizer numbers new tokens in the order that they are added, whatever ids the files give them.
    let vocabulary = tokenizer["model"]["vocab"].as_object().context("it has no vocabulary")?;
    let mut new_ids = vocabulary.len() as u64..;
    let mut seen = HashSet::new();
    let mut added = Vec::new();
    let unlisted = special.into_iter().map(|token| (None, token));
    for (stated_id, token) in listed.into_iter().map(|(id, token)| (Some(id), token)).chain(unlisted) {
        if !seen.insert(token.content.clone()) {
            continue;
        }
        let id = vocabulary.get(&token.content).and_then(Value::as_u64).or_else(|| new_ids.next()).unwrap_or_default();
        ensure!(
            stated_id.is_none_or(|stated| stated == id),
            "`{}` has the id {}, but is token number {id}; check that its files belong together",
            token.content,
            stated_id.unwrap_or_default()
        );
        added.push(AddedToken { id, normalized: token.normalized.or(Some(!token.special)), ..token });
    }
    Ok(added)
}

/// The pad token is among them, which changes how Stable Diffusion 2 reads a `!`.
fn special_tokens(settings: &Map<String, Value>) -> Result<Vec<AddedToken>> {
    let ends = [json!(START), json!(END)];
    let named = SPECIAL_FIELDS.iter().filter_map(|&field| settings.get(field)).flat_map(|value| match value {
        Value::Array(tokens) => tokens.iter().collect(),
        Value::Object(by_role) if !by_role.contains_key("content") => by_role.values().collect(),
        token => vec![token],
    });
    named.chain(&ends).map(|token| Ok(AddedToken { special: true, ..AddedToken::parse(token)? })).collect()
}

fn from_merges(vocab: Map<String, Value>, merges: &str) -> Value {
    let merges: Vec<&str> =
        merges.lines().map(str::trim_end).filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let start = json!([START, vocab.get(START)]);
    let end = json!([END, vocab.get(END)]);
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
