//! A network's ports, and what becomes of a panic.

use anyhow::Result;
use prost::Message;

use super::support::{fixture, signature};
use crate::backend::cpu::executor::lock;
use crate::backend::cpu::network::CpuNetwork;
use crate::backend::cpu::ops::Op;
use crate::backend::network::Network;
use crate::backend::options::{DeviceOptions, Precision};
use crate::backend::threads::SharedPool;
use crate::bundle::names::{CONTEXT, DENOISER, PREDICTION, SAMPLE, TEXT_ENCODER, TIMESTEP, TOKENS};
use crate::bundle::{Bundle, Component, ElementType, Input, Output, Signature, onnx};
use crate::progress::Progress;

fn load(component: &Component, signature: &Signature) -> Result<CpuNetwork> {
    // In `half`, a layer's encoding follows from whether it depends on the image.
    let options = DeviceOptions { precision: Precision::F32, ..DeviceOptions::default() };
    CpuNetwork::load(component, signature, &options, &SharedPool::new(2), &Progress::default())
}

fn run(network: &mut CpuNetwork, inputs: &[Input], output: &str, len: usize) -> Result<Vec<f32>> {
    let mut values = vec![f32::NAN; len];
    network.run(inputs, &mut [Output { name: output, values: &mut values }])?;
    assert!(values.iter().all(|value| value.is_finite()));
    Ok(values)
}

/// Every input of the denoiser for each of these images, in another order than the graph's.
fn denoiser_inputs(signature: &Signature, images: &[usize]) -> Vec<Input<'static>> {
    let input = |name: &'static str| {
        let len = signature.input(name).unwrap().len();
        let of_image = |&image: &usize| (0..len).map(move |at| ((at + 7 * image) as f32).sin() + 1.0);
        Input::floats(name, images.iter().flat_map(of_image).collect::<Vec<_>>())
    };
    vec![input(CONTEXT), input(TIMESTEP), input(SAMPLE)]
}

#[test]
fn any_input_may_be_batched_or_shared() -> Result<()> {
    let bundle = Bundle::open(&fixture("bundle-v2"))?;
    let mut signature = signature(&bundle, DENOISER);
    let len = signature.output(PREDICTION)?.len();
    // The shared inputs repeat, alternate and change.
    let images = [0, 0, 1, 0, 2, 1];
    let mut alone = Vec::new();
    for image in images {
        let mut network = load(bundle.denoiser(), &signature)?;
        alone.extend(run(&mut network, &denoiser_inputs(&signature, &[image]), PREDICTION, len)?);
    }
    for batched in [&[SAMPLE][..], &[SAMPLE, CONTEXT], &[SAMPLE, TIMESTEP, CONTEXT]] {
        signature.inputs.iter_mut().for_each(|input| input.is_batched = batched.contains(&input.name.as_str()));
        let mut network = load(bundle.denoiser(), &signature)?;
        let together = run(&mut network, &denoiser_inputs(&signature, &images), PREDICTION, images.len() * len)?;
        assert_eq!(together, alone, "{batched:?}");
    }
    Ok(())
}

#[test]
fn ids_fuse_into_the_lookup_as_integers_and_as_floats() -> Result<()> {
    let encode = |bundle: &Bundle, element_type: ElementType| -> Result<Vec<f32>> {
        let mut signature = signature(bundle, TEXT_ENCODER);
        signature.inputs.iter_mut().for_each(|input| input.element_type = element_type);
        let mut network = load(bundle.component(TEXT_ENCODER)?, &signature)?;
        let ids: Vec<i64> = (0..signature.input(TOKENS)?.len() as i64).map(|at| at * 31 % 500).collect();
        let context = run(&mut network, &[Input::integers(TOKENS, ids)], CONTEXT, signature.output(CONTEXT)?.len())?;
        assert!(network.take_costs().iter().any(|cost| cost.kind == "lookup"));
        Ok(context)
    };
    let with_cast = Bundle::open(&fixture("bundle-v2"))?;

    let folder = tempfile::tempdir()?;
    for entry in fixture("bundle-v2").read_dir()?.flatten() {
        std::fs::write(folder.path().join(entry.file_name()), std::fs::read(entry.path())?)?;
    }
    let mut model = with_cast.component(TEXT_ENCODER)?.graph()?;
    let nodes = &mut model.graph.get_or_insert_default().node;
    let cast =
        nodes.remove(nodes.iter().position(|node| node.op_type == "Cast" && onnx::reads(node) == [TOKENS]).unwrap());
    for input in nodes.iter_mut().flat_map(|node| &mut node.input).filter(|input| **input == cast.output[0]) {
        *input = TOKENS.into();
    }
    std::fs::write(folder.path().join("text.onnx"), model.encode_to_vec())?;
    let direct = Bundle::open(folder.path())?;

    assert_eq!(encode(&direct, ElementType::I64)?, encode(&with_cast, ElementType::F32)?);
    Ok(())
}

#[test]
fn a_panic_in_a_kernel_is_reported_as_a_bug_and_the_network_stays_usable() -> Result<()> {
    let bundle = Bundle::open(&fixture("bundle-v2"))?;
    let signature = signature(&bundle, DENOISER);
    let predict = |network: &mut CpuNetwork, image: usize| {
        run(network, &denoiser_inputs(&signature, &[image]), PREDICTION, signature.output(PREDICTION)?.len())
    };
    let expected = predict(&mut load(bundle.denoiser(), &signature)?, 1)?;

    let mut network = load(bundle.denoiser(), &signature)?;
    let before = predict(&mut network, 0)?;
    // The kernel asserts the lengths of its maps. It fails before most steps have seen the new timestep and context.
    let toggle_fault = |network: &CpuNetwork| {
        let mut executor = lock(&network.executor);
        let first_conv = executor.program.steps.iter_mut().find_map(|step| match &mut step.op {
            Op::Conv(op) if op.conv.filters.kernel == [3, 3] => Some(op),
            _ => None,
        });
        first_conv.unwrap().prologue.size[0] ^= 1;
    };
    toggle_fault(&network);
    let error = format!("{:#}", predict(&mut network, 1).unwrap_err());
    assert!(error.starts_with("this is a bug in fewstep (assertion `left == right` failed"), "{error}");
    assert!(error.contains("report it") && !error.contains("malformed") && !error.contains('\n'), "{error}");

    toggle_fault(&network);
    assert_eq!(predict(&mut network, 1)?, expected);
    assert_eq!(predict(&mut network, 0)?, before);
    Ok(())
}
