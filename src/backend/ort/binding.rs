//! A session whose inputs and outputs stay at fixed addresses, as CUDA graphs require.

use anyhow::Result;
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};
use ort::value::Tensor;
use prost::Message;
use tract_onnx::pb::GraphProto;

use crate::bundle::onnx::{self, FLOAT, Signature};

/// A session and the tensors that it always runs on.
struct Bound {
    binding: IoBinding,
    session: Session,
}

impl Bound {
    fn run(&mut self) -> Result<()> {
        self.session.run_binding(&self.binding)?;
        Ok(())
    }
}

pub struct Binding {
    /// The network, and before and after it the copies to and from a CUDA device.
    upload: Option<Bound>,
    network: Bound,
    download: Option<Bound>,
    inputs: Vec<(String, Tensor<f32>)>,
    outputs: Vec<(String, Tensor<f32>)>,
    // Declared last, so that it outlives the tensors that it made.
    _device_memory: Option<Allocator>,
}

/// A model that copies each of these inputs to an output of the same name with `/copy` after it.
pub fn copying_model(values: &[(String, Vec<usize>)], batch: usize) -> Vec<u8> {
    let mut graph = GraphProto { name: "copy".into(), ..Default::default() };
    for (name, shape) in values {
        let (copy, dims) =
            (format!("{name}/copy"), || std::iter::once(batch).chain(shape.iter().copied()).map(onnx::fixed));
        graph.node.push(onnx::node("Identity", &[name], &copy, &[]));
        graph.input.push(onnx::value_info(name, FLOAT, dims()));
        graph.output.push(onnx::value_info(&copy, FLOAT, dims()));
    }
    onnx::model(graph).encode_to_vec()
}

impl Binding {
    /// `cuda_session` makes a plain CUDA session from a model, if the network runs on such a device.
    ///
    /// ONNX Runtime 1.17 has no call that copies between devices, and the `ort` crate's stand-in
    /// needs a later version, so sessions of `Identity` do the copying.
    pub fn new(
        session: Session,
        signature: &Signature,
        batch: usize,
        cuda_session: Option<impl Fn(&[u8]) -> Result<Session>>,
    ) -> Result<Self> {
        let tensors = |memory: &Allocator, values: &[(String, Vec<usize>)]| -> Result<Vec<(String, Tensor<f32>)>> {
            values
                .iter()
                .map(|(name, shape)| Ok((name.clone(), Tensor::new(memory, [&[batch], &shape[..]].concat())?)))
                .collect()
        };
        let bound = |session: Session| -> Result<Bound> { Ok(Bound { binding: session.create_binding()?, session }) };
        let host = Allocator::default();
        let (inputs, mut outputs) = (tensors(&host, &signature.inputs)?, tensors(&host, &signature.outputs)?);
        let mut network = bound(session)?;
        let Some(cuda_session) = cuda_session else {
            outputs.iter_mut().try_for_each(|(name, tensor)| network.binding.bind_output(name.as_str(), tensor))?;
            return Ok(Self { upload: None, network, download: None, inputs, outputs, _device_memory: None });
        };

        let mut upload = bound(cuda_session(&copying_model(&signature.inputs, batch))?)?;
        let mut download = bound(cuda_session(&copying_model(&signature.outputs, batch))?)?;
        let device = MemoryInfo::new(AllocationDevice::CUDA, 0, AllocatorType::Device, MemoryType::Default)?;
        let device_memory = Allocator::new(&upload.session, device)?;
        for (name, tensor) in &mut tensors(&device_memory, &signature.inputs)? {
            upload.binding.bind_output(format!("{name}/copy"), &mut *tensor)?;
            network.binding.bind_input(name.as_str(), tensor)?;
        }
        for ((name, tensor), (_, on_host)) in tensors(&device_memory, &signature.outputs)?.iter_mut().zip(&mut outputs)
        {
            network.binding.bind_output(name.as_str(), &mut *tensor)?;
            download.binding.bind_input(name.as_str(), tensor)?;
            download.binding.bind_output(format!("{name}/copy"), on_host)?;
        }
        Ok(Self {
            upload: Some(upload),
            network,
            download: Some(download),
            inputs,
            outputs,
            _device_memory: Some(device_memory),
        })
    }

    /// Evaluates up to a batch of images. An input that is shorter is repeated, and what the repeats give is ignored.
    pub fn run(&mut self, inputs: &[&[f32]], outputs: &mut [&mut [f32]]) -> Result<()> {
        let first = self.upload.as_mut().unwrap_or(&mut self.network);
        for (index, (name, tensor)) in self.inputs.iter_mut().enumerate() {
            let values = inputs.get(index).copied().unwrap_or(&[1.0]);
            tensor
                .extract_tensor_mut()
                .1
                .chunks_mut(values.len())
                .for_each(|part| part.copy_from_slice(&values[..part.len()]));
            // Binding an input is what copies it, where the session's device is not the host.
            first.binding.bind_input(name.as_str(), tensor)?;
        }
        first.binding.synchronize_inputs()?;
        [self.upload.as_mut(), Some(&mut self.network), self.download.as_mut()]
            .into_iter()
            .flatten()
            .try_for_each(Bound::run)?;
        for (output, (_, tensor)) in outputs.iter_mut().zip(&self.outputs) {
            output.copy_from_slice(&tensor.extract_tensor().1[..output.len()]);
        }
        Ok(())
    }
}
