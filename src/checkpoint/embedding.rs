//! Textual inversions (Gal et al. 2022): vectors that take the place of a word's tokens.

use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::tensor_file::TensorFile;
use crate::tensor::all_finite;

/// More than fit in a chunk of any prompt.
const MOST_VECTORS: usize = 1024;
const WIDEST: usize = 1 << 14;
/// Where AUTOMATIC1111's web UI and kohya's scripts keep the vectors. diffusers keeps them under the word itself.
const KEY_PREFIX: &str = "string_to_param.";
const KEY: &str = "emb_params";
/// SDXL's have vectors for each of its encoders, in this order.
const PAIRED_KEYS: [&str; 2] = ["clip_l", "clip_g"];

pub struct Embedding {
    /// What a prompt may call it. The first is its file's stem.
    pub names: Vec<String>,
    /// For each text encoder.
    pub vectors: Vec<Vectors>,
}

pub struct Vectors {
    pub width: usize,
    /// One vector after another.
    pub values: Vec<f32>,
}

impl Vectors {
    pub fn count(&self) -> usize {
        self.values.len() / self.width
    }
}

/// The keys of the vectors for each text encoder, if the file is an embedding.
fn vector_keys(file: &TensorFile) -> Option<Vec<&str>> {
    let keys: Vec<&str> = file.keys().collect();
    if PAIRED_KEYS.iter().all(|key| keys.contains(key)) {
        return Some(PAIRED_KEYS.into());
    }
    let named: Vec<&str> = keys.iter().copied().filter(|&key| key == KEY || key.starts_with(KEY_PREFIX)).collect();
    // A key with a dot is the path of a layer, and no word.
    let is_word = |key: &str| !key.contains('.') && file.shape(key).is_some_and(|shape| shape.len() <= 2);
    match (&named[..], &keys[..]) {
        (&[only], _) => Some(vec![only]),
        (_, &[only]) if is_word(only) => Some(vec![only]),
        _ => None,
    }
}

pub fn is_embedding(file: &TensorFile) -> bool {
    vector_keys(file).is_some()
}

impl Embedding {
    pub fn read(file: &TensorFile, name: &Path) -> Result<Self> {
        let Some(keys) = vector_keys(file) else { bail!("it does not have one list of vectors for each text encoder") };
        let tensors = file.tensors(|key| keys.contains(&key).then(|| key.into()))?;
        let mut vectors: Vec<Vectors> = Vec::new();
        for &key in &keys {
            let shape = tensors.shape(key);
            let (&[width @ 1..=WIDEST] | &[1..=MOST_VECTORS, width @ 1..=WIDEST]) = shape else {
                bail!("its tensor `{key}` has the shape {shape:?}, which is not that of a few vectors")
            };
            let values = tensors.values(key).into_owned();
            ensure!(all_finite(&values), "its tensor `{key}` holds NaN or infinity; fetch or train it again");
            vectors.push(Vectors { width, values });
        }
        ensure!(
            vectors.iter().all(|other| other.count() == vectors[0].count()),
            "it has another number of vectors for each text encoder"
        );
        let mut names = vec![name.file_stem().unwrap_or_default().to_string_lossy().into_owned()];
        if let [word] = keys[..]
            && ![KEY, ""].contains(&word)
            && !word.starts_with(KEY_PREFIX)
        {
            names.push(word.into());
        }
        Ok(Self { names, vectors })
    }
}
