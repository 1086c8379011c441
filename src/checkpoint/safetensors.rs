//! The safetensors format.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::files::{self, MappedFile};
use crate::tensor::{DType, MappedTensor, TensorMap};

/// A file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: usize = 8;

pub struct SafetensorsFile {
    pub file: Arc<MappedFile>,
    header: safetensors::tensor::Metadata,
    data_start: usize,
}

impl SafetensorsFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(files::map(path)?);
        let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|error| {
            let path = path.display();
            anyhow!("{path} is cut short or is not a safetensors file ({error}); delete it and fetch it again")
        })?;
        Ok(Self { file, header, data_start: LENGTH_BYTES + header_len })
    }

    pub fn keys(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    pub fn metadata(&self, field: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(field).map(String::as_str)
    }

    /// Its tensors, each under the name that `rename` gives its key. Those that get none are left out.
    pub fn tensors(&self, rename: impl Fn(&str) -> Option<String>) -> Result<TensorMap> {
        let mut tensors = TensorMap::default();
        for key in self.keys() {
            if let Some(name) = rename(&key) {
                let tensor =
                    self.tensor(&key).with_context(|| format!("cannot read {}", self.file.path().display()))?;
                tensors.insert(name, tensor);
            }
        }
        Ok(tensors)
    }

    fn tensor(&self, key: &str) -> Result<MappedTensor> {
        let info = self.header.info(key).with_context(|| format!("it has no tensor `{key}`"))?;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            other => bail!("tensor `{key}` is {other}; save it as f32, f16 or bf16"),
        };
        let (start, _) = info.data_offsets;
        MappedTensor::new(&self.file, self.data_start + start, dtype, info.shape.clone())
            .with_context(|| format!("tensor `{key}` runs past the end of the file"))
    }
}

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
