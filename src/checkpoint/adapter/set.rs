//! A stack of adapters that fit a model, each at its strength.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::changes::WeightChanges;
use super::matching::MatchedAdapter;
use super::source::Adapter;
use crate::bundle::{Assumption, Bundle, cache};
use crate::error::{Field, message, require};
use crate::progress::Progress;

/// Clones share what has been read.
#[derive(Clone, Default)]
pub struct AdapterSet {
    adapters: Vec<Adapter>,
    /// One for each of them.
    matched: Vec<Arc<MatchedAdapter>>,
}

impl AdapterSet {
    /// This set, and then `more`, which the caller has named in `field`. Those that are in `recent`, and have not
    /// changed since, are not matched with the bundle again.
    pub fn with(
        &self,
        more: &[Adapter],
        field: Field,
        bundle: &Bundle,
        recent: &Self,
        progress: &Progress,
    ) -> Result<Self> {
        let mut set = self.clone();
        for adapter in more {
            require!(adapter.strength.is_finite(), field, " has a strength that is NaN or infinite");
            progress.check()?;
            let matched = recent
                .find_or_match(adapter, bundle, progress)
                .with_context(|| message!("cannot apply ", field, " ", adapter.path.display()))?;
            if matched.is_scale_assumed {
                progress.note(Assumption::AdapterScale.note());
            }
            set.adapters.push(adapter.clone());
            set.matched.push(matched);
        }
        Ok(set)
    }

    fn find_or_match(&self, adapter: &Adapter, bundle: &Bundle, progress: &Progress) -> Result<Arc<MatchedAdapter>> {
        let file = adapter.open(progress)?;
        if let Some(name) = file.embedding_name() {
            progress.note(message!(
                file.path.display(),
                " also holds the textual inversion `{name}`, which is not used; give its own file to ",
                Field::Embeddings
            ));
        }
        let key = file.key()?;
        match self.matched.iter().find(|matched| matched.path == file.path && matched.key == key) {
            Some(matched) => Ok(Arc::clone(matched)),
            None => Ok(MatchedAdapter::new(&file, key, bundle)?.into()),
        }
    }

    pub fn adapters(&self) -> &[Adapter] {
        &self.adapters
    }

    /// Whether the scale of one of them is a guess.
    pub fn is_scale_assumed(&self) -> bool {
        self.matched.iter().any(|matched| matched.is_scale_assumed)
    }

    /// What they do to one component. An adapter at a strength of 0 is left out, so it changes no bit.
    pub fn changes(&self, component: &str) -> WeightChanges {
        let mut changes = WeightChanges::default();
        for (adapter, matched) in self.adapters.iter().zip(&self.matched) {
            if let Some(deltas) = matched.deltas.get(component).filter(|_| adapter.strength != 0.0) {
                changes.push(deltas, &matched.key, adapter.strength);
            }
        }
        changes
    }

    /// What changes when an adapter or its strength does.
    pub fn key(&self) -> String {
        let pairs = self.adapters.iter().zip(&self.matched);
        let text: String = pairs.map(|(adapter, matched)| format!("{}x{} ", matched.key, adapter.strength)).collect();
        cache::key(&[text.as_bytes()])
    }
}
