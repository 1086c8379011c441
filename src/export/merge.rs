//! Writing a bundle that has adapters in its weights. Only training and exporting need one, since the back ends apply adapters
//! themselves.

use anyhow::Result;

use super::head;
use crate::bundle::names::DENOISER;
use crate::bundle::{Assumption, Bundle, BundleWriter, Manifest};
use crate::checkpoint::adapter::{AdaptedTensors, AdapterSet};

/// Writes those of `base`'s components that the adapters change.
pub fn merge_adapters(base: &Bundle, adapters: &AdapterSet, writer: &BundleWriter) -> Result<Manifest> {
    let mut manifest = base.manifest().clone();
    if adapters.is_scale_assumed() && !manifest.assumed.contains(&Assumption::AdapterScale) {
        manifest.assumed.push(Assumption::AdapterScale);
    }
    for component in base.components() {
        let changes = adapters.changes(&component.name);
        if changes.is_empty() {
            continue;
        }
        let mut model = component.graph()?;
        let mut ports = component.info.ports.clone();
        if component.name == DENOISER {
            head::remove(&std::mem::take(&mut manifest.variance_heads), &mut model, &mut ports);
        }
        let weights = AdaptedTensors { base: component.weights()?, changes };
        let mut merged = writer.component(&component.name)?;
        merged.add_all(&mut model, &weights.base, |name, _| Ok(weights.changed_values(name).map(Into::into)))?;
        manifest.set_component(merged.finish(model, ports)?);
    }
    Ok(manifest)
}
