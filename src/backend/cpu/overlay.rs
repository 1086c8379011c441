//! What adapters lay over a program's packed weights, which stay as they are.

use std::collections::BTreeMap;

use super::weight::Weight;
use crate::kernels::{AlignedBuffer, Branch, Conv};

/// Its entries are known by where their weights start in the pack.
#[derive(Default)]
pub struct Overlay(BTreeMap<usize, Patch>);

pub enum Patch {
    /// A low-rank change, which is computed beside the layer.
    Branch(Branch),
    Merged(Merged),
}

/// A weight with the changes merged in.
pub struct Merged {
    pub words: AlignedBuffer,
    pub len: usize,
    /// The layer that reads it, where that differs from the program's in how its filters are stored.
    pub conv: Option<Conv>,
}

impl Overlay {
    pub fn none() -> &'static Self {
        static NONE: Overlay = Overlay(BTreeMap::new());
        &NONE
    }

    pub fn insert(&mut self, weight: &Weight, patch: Patch) {
        self.0.insert(weight.words().start, patch);
    }

    pub fn branch(&self, filters: &Weight) -> Option<&Branch> {
        if let Patch::Branch(branch) = self.0.get(&filters.words().start)? { Some(branch) } else { None }
    }

    /// The layer that reads the [`Self::words`] of `filters`, given the program's own.
    pub fn conv<'a>(&'a self, filters: &Weight, own: &'a Conv) -> &'a Conv {
        match self.0.get(&filters.words().start) {
            Some(Patch::Merged(Merged { conv: Some(conv), .. })) => conv,
            _ => own,
        }
    }

    /// A weight's packed words: those that replace it, or else its own in `pack`.
    pub fn words<'a>(&'a self, weight: &Weight, pack: &'a [f32]) -> &'a [f32] {
        let words = weight.words();
        match self.0.get(&words.start) {
            Some(Patch::Merged(merged)) => &merged.words[..merged.len],
            _ => &pack[words],
        }
    }
}
