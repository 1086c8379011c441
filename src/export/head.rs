//! Variance heads on a denoiser's graph.

use anyhow::Result;
use tract_onnx::pb::ModelProto;

use super::builder::Graph;
use super::layers::{Activation, Conv2d, GroupNorm};
use super::weight_source::WeightSource;
use crate::backend::cpu;
use crate::bundle::names::{DENOISER, PREDICTION, head_output};
use crate::bundle::{Bundle, BundleWriter, Manifest, Ports};
use crate::progress::Progress;
use crate::sampler::Variance;

/// Takes heads out of a denoiser's graph and ports. All must go when its weights change, since a head knows only
/// the network that it was trained on.
pub fn remove(heads: &[Variance], model: &mut ModelProto, ports: &mut Ports) {
    let prefixes: Vec<String> = heads.iter().copied().map(head_output).collect();
    let is_of_head = |name: &str| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let graph = model.graph.get_or_insert_default();
    graph.node.retain(|node| !node.output.iter().any(|output| is_of_head(output)));
    graph.initializer.retain(|tensor| !is_of_head(&tensor.name));
    graph.output.retain(|output| !is_of_head(&output.name));
    ports.outputs.retain(|output| !is_of_head(&output.name));
}

/// Writes `base`'s denoiser with a new head on its last features: a norm, SiLU and a convolution that starts at zero.
pub fn add(base: &Bundle, head: Variance, writer: &BundleWriter, progress: &Progress) -> Result<Manifest> {
    let mut manifest = base.manifest().clone();
    let denoiser = base.denoiser();
    let [channels, height, width] = manifest.sample_shape;
    let signature = manifest.signature(DENOISER, manifest.sample_shape)?;
    let features = cpu::last_features(denoiser, &signature, [height, width])?;
    let features = Activation::new(features.value, features.channels);

    let mut model = denoiser.graph()?;
    let mut ports = denoiser.info.ports.clone();
    remove(&[head], &mut model, &mut ports);
    let mut component = writer.component(DENOISER)?;
    component.add_all(&mut model, &denoiser.weights()?, |_, _| Ok(None))?;

    let name = head_output(head);
    let mut graph = Graph::extending(model, WeightSource::Neutral, component, progress);
    let mut root = graph.root();
    let mut builder = root.at(&name);
    let normal = builder.at("norm").group_norm(&features, norm_for(features.channels))?;
    let activated = builder.silu(&normal);
    let variance = builder.at("conv").conv(&activated, Conv2d::same(channels, 3))?;
    if let Some(mut port) = ports.outputs.iter().find(|output| output.name == PREDICTION).cloned() {
        port.name = name;
        ports.outputs.push(port);
    }
    manifest.set_component(graph.finish(ports, &[&variance.value])?);
    manifest.variance_heads.retain(|&other| other != head);
    manifest.variance_heads.push(head);
    Ok(manifest)
}

/// Up to the usual 32 groups, each of at least two channels.
fn norm_for(channels: usize) -> GroupNorm {
    let groups = (1..=32).rev().find(|&groups| channels.is_multiple_of(groups) && channels >= 2 * groups);
    GroupNorm { groups: groups.unwrap_or(1), epsilon: 1e-5 }
}
