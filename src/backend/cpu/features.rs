//! Where a new output head can be attached to a network.

use anyhow::{Result, bail};

use super::compile::compile;
use super::ops::Op;
use crate::bundle::{Component, Signature};

/// A feature map in a graph.
pub struct Features {
    /// The name of its value.
    pub value: String,
    pub channels: usize,
}

/// What a network's last convolution reads, before any norm. It must have this height and width.
pub fn last_features(component: &Component, signature: &Signature, size: [usize; 2]) -> Result<Features> {
    let program = compile(component, signature)?.program;
    let last_conv = program.steps.iter().rfind(|step| matches!(step.op, Op::Conv(_)));
    let prologue = last_conv.and_then(|step| step.op.prologue());
    let at_size = prologue.filter(|prologue| prologue.size == size && !prologue.upsample);
    let Some(&[map]) = at_size.map(|prologue| &prologue.sources[..]) else {
        bail!("this network does not end in a convolution of one feature map, so it has no place for a head");
    };
    let map = &program.maps[map];
    Ok(Features { value: map.name.clone(), channels: map.order.channels() })
}
