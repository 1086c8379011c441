//! What every back end provides.

use anyhow::Result;

use super::options::Precision;
use crate::bundle::{Component, Input, Output};
use crate::checkpoint::adapter::WeightChanges;
use crate::progress::Progress;

/// The time that one layer took.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// The layer's name in the graph.
    pub name: String,
    /// Its kernel and shape.
    pub kind: String,
    /// Multiplies and adds, as a direct computation would need.
    pub operations: usize,
    /// The mean time for one image.
    pub milliseconds: f64,
}

/// A component that is ready to run with one signature.
pub trait Network {
    /// Evaluates up to [`Self::batch_size`] images. Inputs and outputs are found by name, and may come in any order.
    /// A batched input holds each image's values in turn, and a shared one holds a single set for all.
    fn run(&mut self, inputs: &[Input], outputs: &mut [Output]) -> Result<()>;

    /// Takes these changes to its component's weights in place of those that it has, and says whether it could. If it
    /// could not, or if this fails, it must be started again.
    fn adapt(&mut self, _component: &Component, _changes: &WeightChanges, _progress: &Progress) -> Result<bool> {
        Ok(false)
    }

    /// The most images that one call to `run` takes.
    fn batch_size(&self) -> usize;
    /// The precision in use; never [`Precision::Auto`].
    fn precision(&self) -> Precision;
    /// The instructions or the library in use.
    fn device(&self) -> String;

    /// What each layer has cost since the last call, where the back end can tell.
    fn take_costs(&mut self) -> Vec<LayerCost> {
        Vec::new()
    }
}
