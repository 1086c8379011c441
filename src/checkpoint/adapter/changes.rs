//! What a stack of adapters does to one component's weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use ndarray::{Array1, Axis, concatenate};

use super::delta::{Delta, LowRankDelta};
use crate::bundle::cache;
use crate::kernels::LowRankChange;
use crate::tensor::{TensorMap, WeightsHash};

/// One adapter's changes to a component, by the name of the tensor that each is for.
pub type Deltas = BTreeMap<String, Delta>;

/// The adapters' changes add up. Each is that of the model's own weights, so their order does not matter.
#[derive(Clone, Default)]
pub struct WeightChanges {
    adapters: Vec<Weighted>,
    key: String,
}

#[derive(Clone)]
struct Weighted {
    deltas: Arc<Deltas>,
    strength: f32,
}

impl WeightChanges {
    pub(super) fn push(&mut self, deltas: &Arc<Deltas>, adapter_key: &str, strength: f32) {
        self.adapters.push(Weighted { deltas: Arc::clone(deltas), strength });
        self.key = cache::key(&[self.key.as_bytes(), adapter_key.as_bytes(), &strength.to_le_bytes()]);
    }

    pub fn is_empty(&self) -> bool {
        self.adapters.is_empty()
    }

    /// What changes when one of the adapters or strengths does. It is empty if there are none. Tables are stored under
    /// it, so it must stay the same from release to release.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether this tensor is changed.
    pub fn affects(&self, tensor: &str) -> bool {
        self.deltas(tensor).next().is_some()
    }

    fn deltas(&self, tensor: &str) -> impl Iterator<Item = (&Delta, f32)> {
        self.adapters.iter().filter_map(move |adapter| Some((adapter.deltas.get(tensor)?, adapter.strength)))
    }

    /// Whether [`Self::low_rank`] needs the model's own weights.
    pub fn has_magnitudes(&self) -> bool {
        self.adapters.iter().flat_map(|adapter| adapter.deltas.values()).any(|delta| delta.magnitudes.is_some())
    }

    /// All the changes to a tensor as one pair of factors, if each has a low rank.
    pub fn low_rank(&self, tensor: &str, base: &TensorMap) -> Option<LowRankChange> {
        let in_factors = |(delta, strength): (&Delta, f32)| delta.low_rank(base.get(tensor), strength);
        let terms: Vec<LowRankDelta> = self.deltas(tensor).map(in_factors).collect::<Option<_>>()?;
        let downs: Vec<_> = terms.iter().map(|term| term.factors.down.view()).collect();
        let ups: Vec<_> = terms.iter().map(|term| term.factors.up.view()).collect();
        let down = concatenate(Axis(0), &downs).ok()?;
        let up = concatenate(Axis(1), &ups).ok()?;
        let mut gains: Option<Array1<f32>> = None;
        for share in terms.iter().filter_map(|term| term.own_share.as_ref()) {
            *gains.get_or_insert_with(|| Array1::ones(share.len())) += share;
        }
        Some(LowRankChange {
            rank: down.nrows(),
            down: down.into_flat().to_vec(),
            up: up.into_flat().to_vec(),
            gains: gains.map(|gains| gains.to_vec()),
        })
    }
}

/// A component's weights with the changes merged in, one tensor at a time as they are read.
pub struct AdaptedTensors {
    pub base: TensorMap,
    pub changes: WeightChanges,
}

impl AdaptedTensors {
    /// A tensor's values, which may be made in `scratch`. They are none if there is no such tensor.
    pub fn values_in<'a>(&'a self, name: &str, scratch: &'a mut Vec<f32>) -> &'a [f32] {
        let Some(tensor) = self.base.get(name).filter(|_| self.changes.affects(name)) else {
            return self.base.values_in(name, scratch);
        };
        let values = tensor.copy_to(scratch);
        for (delta, strength) in self.changes.deltas(name) {
            delta.add_to(values, tensor, strength);
        }
        values
    }

    /// The values of a tensor that is changed.
    pub fn changed_values(&self, name: &str) -> Option<Vec<f32>> {
        self.changes.affects(name).then(|| self.values_in(name, &mut Vec::new()).to_vec())
    }

    /// The hash that a bundle with these weights would have. It reads them all.
    pub fn hash(&self) -> String {
        let mut hash = WeightsHash::default();
        let mut scratch = Vec::new();
        for (name, _) in self.base.iter() {
            hash.add_values(name, self.values_in(name, &mut scratch));
            self.base.release();
        }
        hash.finish()
    }
}
