//! A bundle's tokenizers, each read when it is first needed.

use anyhow::Result;

use crate::bundle::Bundle;

#[derive(Default)]
pub struct Tokenizers {
    #[cfg(feature = "text")]
    by_file: std::collections::BTreeMap<String, tokenizers::Tokenizer>,
}

impl Tokenizers {
    #[cfg(feature = "text")]
    pub fn tokenise(&mut self, bundle: &Bundle, file: &str, text: &str) -> Result<Vec<u32>> {
        let damaged = |error| anyhow::anyhow!("{} ({error})", bundle.damaged(file));
        if !self.by_file.contains_key(file) {
            let tokenizer = tokenizers::from_file(bundle.folder().join(file)).map_err(damaged)?;
            self.by_file.insert(file.into(), tokenizer);
        }
        let encodings =
            self.by_file[file].encode(text, &tokenizers::EncodeOptions::default()).wait().map_err(damaged)?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    #[cfg(not(feature = "text"))]
    pub fn tokenise(&mut self, _: &Bundle, _: &str, _: &str) -> Result<Vec<u32>> {
        anyhow::bail!("this model takes a prompt, and this fewstep was built without the `text` feature")
    }
}
