//! A convolution's backward pass. The gradient of its input is another convolution on the same weights, the adjoint.
//! That of its weights is one product over all the images of the pass, at Winograd's points where that pays.

use super::layer::ConvOp;
use crate::backend::cpu::operator::backward::{Backward, BackwardSizing};
use crate::backend::cpu::operator::filter_packer::Layer;
use crate::backend::cpu::operator::forward::ChannelVectors;
use crate::backend::cpu::operator::prologue_gradient::PrologueImage;
use crate::backend::cpu::operator::tape_memory::OutputGradient;
use crate::backend::cpu::operator::workers::{BackwardScratch, Worker};
use crate::kernels::gradient::{self, ConvImage, GradientTarget};
use crate::kernels::{Conv, Input, InputMap, Output, PackedFilters, padded};

pub fn scratch(op: &ConvOp, sizing: &BackwardSizing) -> BackwardScratch {
    let BackwardSizing { engine, threads, images, maps } = *sizing;
    let own = BackwardScratch {
        scratch: op.adjoint().map_or(0, |adjoint| adjoint.scratch_len(engine, threads)),
        weight_gradient_scratch: op.conv.weight_gradient_scratch_len(engine, threads, images),
        input_gradient: 0,
        output_gradient: if op.conv.stride == [1, 1] { 0 } else { dilated_len(&op.conv) },
    };
    own.max(op.prologue.backward_scratch(maps))
}

fn dilated_len(conv: &Conv) -> usize {
    let [height, width] = conv.dilated_size();
    height * width * padded(conv.filters.outputs)
}

pub fn run(op: &ConvOp, step: &mut Backward) {
    through_epilogue(op, step);
    let adjoint = op.adjoint().filter(|_| op.prologue.requires_grad(step.memory));
    let Backward { output, memory, workers, packer, parameters } = step;
    let keeps_gradients = memory.tensors.are_kept;
    let affine_gradients = memory.with_images(*output, &op.prologue.sources, Some(&op.weights), |images, target| {
        let mut images = op.prologue.recompute(workers, images);
        if let Some(GradientTarget { values, accumulate }) = target {
            weight_gradient(&op.conv, &mut workers.team, &images, GradientTarget { values, accumulate });
            if !keeps_gradients && let Some(name) = op.weights.name() {
                parameters.receive(name, values);
            }
        }
        if let Some(adjoint) = &adjoint {
            let layer = Layer::Adjoint(*output);
            let packed = packer.pack(&mut workers.team, layer, &adjoint.filters, &op.weights, *parameters);
            workers.for_each(&mut images, |worker, image| {
                run_adjoint(&op.conv, adjoint, packed, image.image.output_gradient, worker);
                image.backward(worker, false);
            });
        }
        images.into_iter().map(|image| image.affine_gradients).collect::<Vec<_>>()
    });
    op.prologue.add_affine_gradients(memory, &affine_gradients);
}

/// Multiplies the output's gradient by the gain, in place, and passes it on to the residual and the biases.
fn through_epilogue(op: &ConvOp, step: &mut Backward) {
    struct EpilogueImage<'a> {
        gradient: OutputGradient<'a>,
        bias_gradient: Vec<f32>,
    }

    let residual = op.residual.filter(|&map| step.memory.requires_grad[map]);
    let trains_bias = op.biases.iter().any(|bias| step.memory.vector_requires_grad(bias));
    if residual.is_none() && op.gain == 1.0 && !trains_bias {
        return;
    }
    let gradients = step.memory.output_gradients(step.output, residual).into_iter();
    let mut images: Vec<_> = gradients.map(|gradient| EpilogueImage { gradient, bias_gradient: Vec::new() }).collect();
    step.workers.for_each(&mut images, |Worker { workspace, pool, .. }, image| {
        let OutputGradient { values, residual } = &mut image.gradient;
        let channels = op.conv.filters.outputs;
        let scratch = &mut workspace.scratch;
        let sums =
            gradient::output_gradient(workspace.engine, pool, values, channels, op.gain, residual.take(), scratch);
        image.bias_gradient = sums.into();
    });
    let bias_gradients: Vec<Vec<f32>> = images.into_iter().map(|image| image.bias_gradient).collect();
    for bias in &op.biases {
        step.memory.add_vector_gradients(bias, bias_gradients.iter().map(Vec::as_slice));
    }
}

fn weight_gradient(conv: &Conv, worker: &mut Worker, images: &[PrologueImage], target: GradientTarget) {
    let images: Vec<_> = images
        .iter()
        .map(|image| ConvImage { input: image.input(), output_gradient: image.image.output_gradient })
        .collect();
    conv.weight_gradient(worker.workspace.engine, &mut worker.pool, &images, target, &mut worker.workspace.scratch);
}

/// Takes one image's `gradient` of the output to [`Worker::input_gradient`].
fn run_adjoint(conv: &Conv, adjoint: &Conv, packed: &[f32], gradient: &[f32], worker: &mut Worker) {
    let Worker { workspace, pool, input_gradient, output_gradient } = worker;
    let dilated = if conv.stride == [1, 1] {
        gradient
    } else {
        let buffer = &mut output_gradient[..dilated_len(conv)];
        gradient::dilate(conv, gradient, buffer);
        buffer
    };

    // The adjoint has no prologue and no epilogue, so these are all neutral.
    let ChannelVectors { scale, shift, bias } = &mut workspace.vectors;
    let scale = &mut scale[..adjoint.filters.depth()];
    let shift = &mut shift[..adjoint.filters.depth()];
    let bias = &mut bias[..padded(adjoint.filters.outputs)];
    scale.fill(1.0);
    shift.fill(0.0);
    bias.fill(0.0);

    let sources = [InputMap { values: dilated, channels: conv.filters.outputs, moments: &[] }];
    let input = Input { sources: &sources, size: conv.dilated_size(), upsample: false, scale, shift, silu: false };
    let values = &mut input_gradient[..adjoint.size[0] * adjoint.size[1] * bias.len()];
    let output = Output::plain(values, bias);
    adjoint.run(workspace.engine, pool, &input, PackedFilters::plain(packed), output, &mut workspace.scratch);
}
