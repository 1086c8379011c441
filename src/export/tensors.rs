//! A checkpoint's tensors, read from a mapped safetensors file under their current names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// Names that diffusers has changed, and what they are now.
const RENAMED: [(&str, &str); 6] = [
    (".query.", ".to_q."),
    (".key.", ".to_k."),
    (".value.", ".to_v."),
    (".proj_attn.", ".to_out.0."),
    (".Conv2d_0.", ".conv."),
    ("time_proj.W", "time_proj.weight"),
];

pub struct Tensors<'a> {
    path: PathBuf,
    unread: BTreeMap<String, TensorView<'a>>,
    total: usize,
}

impl<'a> Tensors<'a> {
    pub fn new(path: &Path, bytes: &'a [u8]) -> Result<Self> {
        let file = SafeTensors::deserialize(bytes).map_err(|error| {
            anyhow::anyhow!(
                "{} is cut short or is not a safetensors file ({error}); delete it and fetch it again",
                path.display()
            )
        })?;
        let current = |name: String| RENAMED.iter().fold(name, |name, (old, new)| name.replace(old, new));
        let unread: BTreeMap<_, _> = file.tensors().into_iter().map(|(name, view)| (current(name), view)).collect();
        Ok(Self { path: path.into(), total: unread.len(), unread })
    }

    /// How many tensors have been taken, and how many there are.
    pub fn progress(&self) -> (usize, usize) {
        (self.total - self.unread.len(), self.total)
    }

    /// A tensor's values, if it has this shape apart from dimensions of 1.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let path = self.path.display();
        let view = self.unread.remove(name).with_context(|| {
            format!("{path} has no tensor `{name}`, which config.json calls for; check that the two belong together")
        })?;
        ensure!(
            view.shape().iter().filter(|&&size| size != 1).eq(shape.iter().filter(|&&size| size != 1)),
            "tensor `{name}` in {path} has shape {:?}, but config.json calls for {shape:?}; check that the two belong together",
            view.shape()
        );
        let halves = view.data().as_chunks().0.iter().copied();
        Ok(match view.dtype() {
            Dtype::F32 => view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Dtype::F16 => halves.map(|bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
            Dtype::BF16 => halves.map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            other => bail!("tensor `{name}` in {path} is {other}; save the checkpoint as f32, f16 or bf16"),
        })
    }

    /// Fails if a tensor is left over, since the network that was built is then not the trained one.
    pub fn check_all_read(&self) -> Result<()> {
        match self.unread.keys().next() {
            Some(name) => bail!(
                "{} has a tensor `{name}` that config.json has no place for; check that the two belong together",
                self.path.display()
            ),
            None => Ok(()),
        }
    }
}
