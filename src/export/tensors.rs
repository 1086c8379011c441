//! A checkpoint's tensors, read from a mapped safetensors file under their current names, or made anew.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::Mmap;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::bundle::files;
use crate::sampler::Generator;

/// Names that diffusers and transformers have changed, and what they are now.
const RENAMED: [(&str, &str); 7] = [
    (".query.", ".to_q."),
    (".key.", ".to_k."),
    (".value.", ".to_v."),
    (".proj_attn.", ".to_out.0."),
    (".Conv2d_0.", ".conv."),
    ("time_proj.W", "time_proj.weight"),
    ("text_model.", ""),
];
/// The most weights in one tensor of a new network.
const LARGEST_NEW: usize = 1 << 28;

pub enum Tensors<'a> {
    Stored {
        path: PathBuf,
        file: &'a Mmap,
        unread: BTreeMap<String, TensorView<'a>>,
        total: usize,
    },
    /// As PyTorch initialises layers. A bias takes the bound of the weights before it.
    Initial {
        generator: Box<Generator>,
        bound: f32,
    },
    /// Norms that change nothing, and layers that give zero.
    Neutral,
}

pub fn parse<'a>(path: &Path, bytes: &'a [u8]) -> Result<SafeTensors<'a>> {
    SafeTensors::deserialize(bytes).map_err(|error| {
        anyhow::anyhow!(
            "{} is cut short or is not a safetensors file ({error}); delete it and fetch it again",
            path.display()
        )
    })
}

pub fn floats(name: &str, view: &TensorView) -> Result<Vec<f32>> {
    let bytes = view.data();
    Ok(match view.dtype() {
        Dtype::F32 => bytemuck::pod_collect_to_vec(bytes),
        Dtype::F16 => widen::<f16>(bytes),
        Dtype::BF16 => widen::<bf16>(bytes),
        other => bail!("tensor `{name}` is {other}; save it as f32, f16 or bf16"),
    })
}

/// A piece at a time, since the bytes need not be aligned.
fn widen<T: bytemuck::Pod>(bytes: &[u8]) -> Vec<f32>
where
    [T]: HalfFloatSliceExt,
{
    const PIECE: usize = 1 << 14;
    let mut values = vec![0.0; bytes.len() / 2];
    for (bytes, values) in bytes.chunks(2 * PIECE).zip(values.chunks_mut(PIECE)) {
        bytemuck::pod_collect_to_vec::<u8, T>(bytes).convert_to_f32_slice(values);
    }
    values
}

/// Writes a safetensors file that PyTorch's libraries accept.
pub fn write(path: &Path, tensors: Vec<(String, Vec<usize>, &[f32])>, metadata: &[(&str, &str)]) -> Result<()> {
    let views = tensors
        .into_iter()
        .map(|(name, shape, values)| Ok((name, TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?)));
    let metadata = metadata.iter().chain(&[("format", "pt")]).map(|&(key, value)| (key.into(), value.into())).collect();
    let written = || -> Result<()> {
        let partial = files::partial_file(files::parent(path))?;
        let permissions = partial.as_file().metadata()?.permissions();
        safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, Some(metadata), partial.path())?;
        std::fs::set_permissions(partial.path(), permissions)?;
        std::fs::File::open(partial.path())?.sync_all()?;
        Ok(partial.persist(path).map(drop)?)
    };
    written().with_context(|| files::cannot_write(path))
}

/// The shape that diffusers gives a tensor of our graph, where a norm's vectors broadcast over an
/// image and attention's projections are convolutions.
pub fn checkpoint_shape(name: &str, shape: &[usize]) -> Vec<usize> {
    match *shape {
        [channels, 1, 1] => vec![channels],
        [outputs, inputs, 1, 1] if name.contains(".to_") => vec![outputs, inputs],
        [1, width] if name == "time_proj.weight" => vec![width],
        _ => shape.into(),
    }
}

impl<'a> Tensors<'a> {
    pub fn new(path: &Path, file: &'a Mmap) -> Result<Self> {
        let current = |name: String| RENAMED.iter().fold(name, |name, (old, new)| name.replace(old, new));
        let unread: BTreeMap<_, _> =
            parse(path, file)?.tensors().into_iter().map(|(name, view)| (current(name), view)).collect();
        Ok(Self::Stored { path: path.into(), file, total: unread.len(), unread })
    }

    pub fn initial(seed: u64) -> Self {
        Self::Initial { generator: Box::new(Generator::new(seed)), bound: 0.0 }
    }

    /// Leaves out the tensors that belong to other networks.
    pub fn only(mut self, is_wanted: impl Fn(&str) -> bool) -> Self {
        if let Self::Stored { unread, total, .. } = &mut self {
            unread.retain(|name, _| is_wanted(name));
            *total = unread.len();
        }
        self
    }

    /// How many tensors have been taken, and how many there are.
    pub fn progress(&self) -> (usize, usize) {
        if let Self::Stored { unread, total, .. } = self { (total - unread.len(), *total) } else { (0, 0) }
    }

    /// A tensor's values, if it has this shape apart from dimensions of 1.
    pub fn take(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Self::Stored { path, file, unread, .. } = self else { return self.make(name, shape) };
        let path = path.display();
        let view = unread.remove(name).with_context(|| {
            format!("{path} has no tensor `{name}`, which config.json calls for; check that the two belong together")
        })?;
        ensure!(
            view.shape().iter().filter(|&&size| size != 1).eq(shape.iter().filter(|&&size| size != 1)),
            "tensor `{name}` in {path} has shape {:?}, but config.json calls for {shape:?}; check that the two belong together",
            view.shape()
        );
        let values = floats(name, &view).with_context(|| format!("cannot read {path}"));
        files::release(file, 0..file.len());
        values
    }

    fn make(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let len = shape.iter().try_fold(1usize, |len, &size| len.checked_mul(size)).filter(|&len| len <= LARGEST_NEW);
        let len = len.with_context(|| {
            format!("tensor `{name}` would have the shape {shape:?}, which is more than {LARGEST_NEW} weights")
        })?;
        let (is_norm, is_weight) = (name.contains("norm"), name.ends_with(".weight"));
        let mut values = vec![f32::from(is_norm && is_weight); len];
        match self {
            Self::Initial { generator, .. } if name == "time_proj.weight" => generator.fill(&mut values),
            Self::Initial { generator, bound } if !is_norm => {
                *bound = if is_weight { (shape[0] as f32 / len as f32).sqrt() } else { *bound };
                values.fill_with(|| (2.0 * generator.uniform() - 1.0) * *bound);
            }
            _ => {}
        }
        Ok(values)
    }

    /// Fails if a tensor is left over, since the network that was built is then not the trained one.
    pub fn check_all_read(&self) -> Result<()> {
        if let Self::Stored { path, unread, .. } = self
            && let Some(name) = unread.keys().next()
        {
            bail!(
                "{} has a tensor `{name}` that config.json has no place for; check that the two belong together",
                path.display()
            );
        }
        Ok(())
    }
}
