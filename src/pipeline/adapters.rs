//! Where adapters meet a model: those that it is loaded with, those of a request, and the tables that go with them.

use anyhow::Result;

use super::options::LoadOptions;
use crate::bundle::Bundle;
use crate::bundle::names::DENOISER;
use crate::bundle::tables::Tables;
use crate::checkpoint::adapter::{AdaptedTensors, Adapter, AdapterSet};
use crate::error::Field;
use crate::process::ScheduleConfig;

/// The adapters that the options name for all requests.
pub fn named_in(options: &LoadOptions) -> Vec<Adapter> {
    options.lora.iter().map(Adapter::new).chain(options.adapters.clone()).collect()
}

/// Opens those adapters, and fails unless they fit the bundle.
pub fn open(options: &LoadOptions, bundle: &Bundle) -> Result<AdapterSet> {
    let none = AdapterSet::default();
    none.with(&named_in(options), Field::Lora, bundle, &none, &options.progress)
}

/// The tables for a bundle's denoiser under these adapters.
pub fn tables(bundle: &Bundle, adapters: &AdapterSet, sample_shape: [usize; 3], schedule: &ScheduleConfig) -> Tables {
    let tables = Tables::new(bundle, sample_shape, schedule);
    let changes = adapters.changes(DENOISER);
    if changes.is_empty() {
        return tables;
    }
    let key = changes.key().to_owned();
    // Before 0.6.0 a model could be tuned with only one adapter, at its full strength.
    let may_be_earlier = matches!(adapters.adapters(), [only] if only.strength == 1.0);
    tables.for_adapters(&key, || {
        let base = may_be_earlier.then(|| bundle.denoiser().weights().ok()).flatten()?;
        Some(AdaptedTensors { base, changes }.hash())
    })
}
