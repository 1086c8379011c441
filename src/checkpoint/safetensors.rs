//! Writing safetensors files.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::files;
use crate::tensor::DType;

/// A tensor that is to be written.
pub struct Entry<'a> {
    pub key: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: &'a [u8],
}

/// Writes a file that PyTorch's libraries accept.
pub fn write(path: &Path, entries: Vec<Entry>, metadata: &[(&str, &str)]) -> Result<()> {
    let mut views = Vec::new();
    for entry in entries {
        let dtype = match entry.dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::Bf16 => Dtype::BF16,
            other => bail!("tensor `{}` is {other:?}, but only f32, fp16 and bf16 are written", entry.key),
        };
        views.push((entry.key, TensorView::new(dtype, entry.shape, entry.bytes)?));
    }
    let mut fields: HashMap<String, String> = metadata.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    fields.insert("format".into(), "pt".into());
    let written = || -> Result<()> {
        let partial = files::partial_file(files::parent(path))?;
        // The crate puts a private file of its own in this one's place.
        let permissions = partial.as_file().metadata()?.permissions();
        safetensors::serialize_to_file(views, Some(fields), partial.path())?;
        std::fs::set_permissions(partial.path(), permissions)?;
        std::fs::File::open(partial.path())?.sync_all()?;
        partial.persist(path)?;
        Ok(())
    };
    written().with_context(|| files::cannot_write(path))
}
