//! Writing the LoRA that `finetune` has trained, under PEFT's names.

use std::path::Path;

use anyhow::Result;

use super::matrix::Factors;
use crate::bundle::Manifest;
use crate::checkpoint::safetensors::{self, Entry};
use crate::tensor::{DType, WeightsHash};

/// The field of our own files' metadata that holds the hash of their tensors.
pub(super) const HASH_FIELD: &str = "fewstep_tensors_hash";

/// A layer of the denoiser that has been adapted.
pub struct TrainedLayer<'a> {
    /// The name of its weights, and their shape in the checkpoint.
    pub tensor: &'a str,
    pub shape: Vec<usize>,
    pub factors: Factors<'a>,
}

pub fn write<'a>(path: &Path, base: &Manifest, layers: impl Iterator<Item = TrainedLayer<'a>>) -> Result<()> {
    let mut entries = Vec::new();
    let mut hash = WeightsHash::default();
    for TrainedLayer { tensor, shape, factors } in layers {
        let mut add = |ending: &str, shape: Vec<usize>, values: &'a [f32]| {
            let key = format!("unet.{}{ending}", tensor.strip_suffix(".weight").unwrap_or(tensor));
            hash.add_values(&key, values);
            entries.push(Entry { key, dtype: DType::F32, shape, bytes: bytemuck::cast_slice(values) });
        };
        // A convolution's kernel is in the first factor, so the second is 1x1.
        let unit_kernel = vec![1; shape.len() - 2];
        add(".lora_A.weight", [&[factors.rank], &shape[1..]].concat(), factors.down);
        add(".lora_B.weight", [&[shape[0], factors.rank], &unit_kernel[..]].concat(), factors.up);
    }
    let hash = hash.finish();
    let metadata = [
        ("format_version", "1"),
        ("base_model", &base.name),
        ("base_weights_hash", &base.weights_hash),
        (HASH_FIELD, &hash),
    ];
    safetensors::write(path, entries, &metadata)
}
