//! Variance heads on a denoiser's graph.

use anyhow::Result;
use tract_onnx::pb::ModelProto;

use super::builder::Builder;
use super::derive::derived;
use super::layers::Map;
use super::tensors::Tensors;
use crate::backend::cpu;
use crate::bundle::{Bundle, Manifest, Role, head_output};
use crate::{Progress, Variance};

/// For a denoiser whose weights change: a head knows only the network that it was trained on.
pub fn remove_all(model: &mut ModelProto, manifest: &mut Manifest) {
    remove(model, &std::mem::take(&mut manifest.variance_heads));
}

fn remove(model: &mut ModelProto, heads: &[Variance]) {
    let is_head = |name: &str| heads.iter().any(|&head| name.starts_with(&head_output(head)));
    let graph = model.graph.get_or_insert_default();
    graph.node.retain(|node| !node.output.iter().any(|output| is_head(output)));
    graph.initializer.retain(|tensor| !is_head(&tensor.name));
    graph.output.retain(|output| !is_head(&output.name));
}

/// `base` with a new head on its last features: a norm, SiLU and a convolution that starts at zero.
pub fn add(base: &Bundle, head: Variance, progress: &Progress) -> Result<Bundle> {
    let (name, network, mut manifest) = (head_output(head), base.denoiser(), base.manifest().clone());
    derived(base, name.as_bytes(), progress, |writer| {
        let (features, channels) = cpu::last_features(network, &manifest.signature(manifest.sample_shape, None))?;
        let (mut model, weights, mut out) = (network.graph()?, network.weights()?, writer.network(Role::Denoiser)?);
        remove(&mut model, &[head]);
        out.add_all(&mut model, &weights, |_, _, _| Ok(()))?;
        let mut builder = Builder::extend(model, Tensors::Neutral, out, progress);
        let groups =
            (1..=32).rev().find(|&groups| channels.is_multiple_of(groups) && channels >= 2 * groups).unwrap_or(1);
        let mut map = builder.group_norm(&format!("{name}.norm"), &Map { value: features, channels }, groups, 1e-5)?;
        map.value = builder.silu(&map.value);
        let map = builder.conv(&format!("{name}.conv"), &map, manifest.sample_shape[0], 3)?;
        builder.output_like_the_first(&name, &map.value);
        manifest.record(Role::Denoiser, builder.finish()?);
        manifest.variance_heads.retain(|&other| other != head);
        manifest.variance_heads.push(head);
        Ok(manifest)
    })
}
