//! The hash that a network's weights are known by.

use std::collections::BTreeMap;

/// Covers the names and the values as `f32`, but not their order, shape or stored type. So tables, adapters and
/// training runs go on matching a checkpoint however the exporter changes.
#[derive(Default)]
pub struct WeightsHash {
    tensors: BTreeMap<String, blake3::Hash>,
}

impl WeightsHash {
    /// `hash` is the BLAKE3 of the tensor's values as `f32`.
    pub fn add(&mut self, name: &str, hash: blake3::Hash) {
        self.tensors.insert(name.into(), hash);
    }

    pub fn add_values(&mut self, name: &str, values: &[f32]) {
        self.add(name, blake3::hash(bytemuck::cast_slice(values)));
    }

    pub fn finish(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for (name, hash) in &self.tensors {
            hasher.update(name.as_bytes()).update(&[0]).update(hash.as_bytes());
        }
        hasher.finalize().to_hex().to_string()
    }
}
