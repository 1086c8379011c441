//! A session whose inputs and output stay at fixed addresses, as CUDA graphs require.

use anyhow::Result;
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};
use ort::value::Tensor;
use prost::Message;
use tract_onnx::pb::GraphProto;

use crate::bundle::onnx::{self, FLOAT};
use crate::bundle::{PREDICTION, SAMPLE, TIMESTEP};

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
    samples: Tensor<f32>,
    timesteps: Tensor<f32>,
    predictions: Tensor<f32>,
    // Declared last, so that it outlives the tensors that it made.
    _device_memory: Option<Allocator>,
}

/// A model that copies each of these inputs to an output of the same name with `/copy` after it.
pub fn copying_model(values: &[(&str, &[usize])]) -> Vec<u8> {
    let mut graph = GraphProto { name: "copy".into(), ..Default::default() };
    for &(name, shape) in values {
        let (copy, dims) = (format!("{name}/copy"), || shape.iter().copied().map(onnx::fixed));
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
        shape: [usize; 4],
        cuda_session: Option<impl Fn(&[u8]) -> Result<Session>>,
    ) -> Result<Self> {
        let tensors = |memory: &Allocator| -> Result<[Tensor<f32>; 3]> {
            Ok([Tensor::new(memory, shape)?, Tensor::new(memory, [shape[0]])?, Tensor::new(memory, shape)?])
        };
        let bound = |session: Session| -> Result<Bound> { Ok(Bound { binding: session.create_binding()?, session }) };
        let [samples, timesteps, mut predictions] = tensors(&Allocator::default())?;
        let mut network = bound(session)?;
        let Some(cuda_session) = cuda_session else {
            network.binding.bind_output(PREDICTION, &mut predictions)?;
            return Ok(Self {
                upload: None,
                network,
                download: None,
                samples,
                timesteps,
                predictions,
                _device_memory: None,
            });
        };

        let mut upload = bound(cuda_session(&copying_model(&[(SAMPLE, &shape), (TIMESTEP, &shape[..1])]))?)?;
        let mut download = bound(cuda_session(&copying_model(&[(PREDICTION, &shape)]))?)?;
        let device = MemoryInfo::new(AllocationDevice::CUDA, 0, AllocatorType::Device, MemoryType::Default)?;
        let device_memory = Allocator::new(&upload.session, device)?;
        let [mut device_samples, mut device_timesteps, mut device_predictions] = tensors(&device_memory)?;
        for (name, tensor) in [(SAMPLE, &mut device_samples), (TIMESTEP, &mut device_timesteps)] {
            upload.binding.bind_output(format!("{name}/copy"), &mut *tensor)?;
            network.binding.bind_input(name, tensor)?;
        }
        network.binding.bind_output(PREDICTION, &mut device_predictions)?;
        download.binding.bind_input(PREDICTION, &device_predictions)?;
        download.binding.bind_output(format!("{PREDICTION}/copy"), &mut predictions)?;
        Ok(Self {
            upload: Some(upload),
            network,
            download: Some(download),
            samples,
            timesteps,
            predictions,
            _device_memory: Some(device_memory),
        })
    }

    /// Evaluates up to a batch of images. The rest of a short batch is computed and ignored.
    pub fn run(&mut self, samples: &[f32], timestep: f32, predictions: &mut [f32]) -> Result<()> {
        self.samples.extract_tensor_mut().1[..samples.len()].copy_from_slice(samples);
        self.timesteps.extract_tensor_mut().1.fill(timestep);
        // Binding an input is what copies it, where the session's device is not the host.
        let first = self.upload.as_mut().unwrap_or(&mut self.network);
        first.binding.bind_input(SAMPLE, &self.samples)?;
        first.binding.bind_input(TIMESTEP, &self.timesteps)?;
        first.binding.synchronize_inputs()?;
        [self.upload.as_mut(), Some(&mut self.network), self.download.as_mut()]
            .into_iter()
            .flatten()
            .try_for_each(Bound::run)?;
        predictions.copy_from_slice(&self.predictions.extract_tensor().1[..predictions.len()]);
        Ok(())
    }
}
