//! A program's weights in the layout of one instruction set and precision, as one mappable file.

use std::collections::HashMap;
use std::io::Write;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

use super::program::{Constant, Form, Program, Weight};
use crate::bundle::{Bundle, cache};
use crate::kernels::{Layout, padded};
use crate::{Progress, Stage};

/// Raise this when the same program and layout pack to other bytes.
const LAYOUT_VERSION: u8 = 1;
const HEADER_BYTES: usize = 64;

/// A file of packed weights that may not exist yet.
pub struct Pack<'a> {
    weights: Vec<&'a mut Weight>,
    layout: Layout,
    key: String,
    words: usize,
}

impl<'a> Pack<'a> {
    /// Tells each of the program's weights where it will lie.
    pub fn lay_out(program: &'a mut Program, bundle: &Bundle, layout: Layout) -> Result<Self> {
        let (mut weights, mut words) = (program.weights(), 0);
        for weight in &mut weights {
            let len = match &weight.form {
                Form::Filters(filters) => filters.panels(layout) * filters.panel_len(layout),
                Form::Channels(counts) => counts.iter().copied().map(padded).sum(),
            };
            weight.words = words..words + len;
            words += padded(len);
        }
        // Image sizes that choose the same algorithms share a pack.
        let key = cache::key(&[
            &[LAYOUT_VERSION],
            bundle.manifest().weights_hash.as_bytes(),
            &serde_json::to_vec(&(layout, &weights))?,
        ]);
        Ok(Self { weights, layout, key, words })
    }

    pub fn file_name(&self) -> String {
        format!("{}-{}.pack", self.layout, self.key)
    }

    pub fn file_len(&self) -> usize {
        HEADER_BYTES + 4 * self.words
    }

    fn header(&self) -> String {
        format!("{:<HEADER_BYTES$}", format!("fewstep pack {LAYOUT_VERSION} {}", self.key))
    }

    /// The weights in `file`, if its header and length are this pack's.
    pub fn accept(&self, file: Mmap) -> Option<PackedWeights> {
        (file.len() == self.file_len() && file.starts_with(self.header().as_bytes())).then_some(PackedWeights(file))
    }

    /// Packs one panel at a time, so memory does not grow with the model.
    pub fn write(&self, bundle: &Bundle, to: &mut dyn Write, progress: &Progress) -> Result<()> {
        bundle.verify()?;
        let (graph, stored) = (bundle.graph()?.graph.unwrap_or_default(), bundle.weights()?);
        let tensors: HashMap<&str, _> = graph.initializer.iter().map(|tensor| (tensor.name.as_str(), tensor)).collect();
        to.write_all(self.header().as_bytes())?;
        let mut words = Vec::new();
        for weight in &self.weights {
            let values = match &weight.constant {
                Constant::Stored(name) => stored
                    .values(tensors.get(name.as_str()).with_context(|| format!("the graph has no tensor `{name}`"))?)?,
                Constant::Inline(values) => values,
            };
            match &weight.form {
                Form::Filters(filters) => {
                    ensure!(
                        values.len() == filters.count(),
                        "a convolution has {} weights in place of {}",
                        values.len(),
                        filters.count()
                    );
                    words.resize(filters.panel_len(self.layout), 0.0);
                    for panel in 0..filters.panels(self.layout) {
                        filters.pack_panel(self.layout, values, panel, &mut words);
                        to.write_all(bytemuck::cast_slice(&words))?;
                    }
                }
                Form::Channels(counts) => to.write_all(bytemuck::cast_slice(&spread(values, counts)))?,
            }
            let padding = padded(weight.words.len()) - weight.words.len();
            to.write_all(&[0; 4 * padded(1)][..4 * padding])?;
            progress.advance(Stage::Pack, 4 * padded(weight.words.end), 4 * self.words);
        }
        Ok(())
    }
}

/// One value for each padded channel, from one for each channel or for each equal group of them.
fn spread(values: &[f32], counts: &[usize]) -> Vec<f32> {
    let group = counts.iter().sum::<usize>() / values.len().max(1);
    let mut channels = values.iter().flat_map(|&value| std::iter::repeat_n(value, group));
    let mut words = Vec::new();
    for &count in counts {
        let end = words.len() + padded(count);
        words.extend(channels.by_ref().take(count));
        words.resize(end, 0.0);
    }
    words
}

pub struct PackedWeights(Mmap);

impl PackedWeights {
    pub fn words(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0[HEADER_BYTES..])
    }
}
