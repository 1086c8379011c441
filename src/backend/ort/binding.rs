//! A session whose inputs and outputs stay at fixed addresses, as CUDA graphs require.

use anyhow::{Result, ensure};
use ort::memory::{AllocationDevice, Allocator, AllocatorType, MemoryInfo, MemoryType};
use ort::session::{IoBinding, Session};
use ort::value::{DynTensor, TensorElementType};
use prost::Message;
use tract_onnx::pb::GraphProto;

use crate::bundle::{ElementType, Input, Output, Signature, TensorSpec, Values, onnx};

pub struct Binding {
    network: BoundSession,
    transfers: Option<CudaTransfers>,
    signature: Signature,
    batch_size: usize,
    /// The tensors on the host, in the signature's order.
    inputs: Vec<DynTensor>,
    outputs: Vec<DynTensor>,
}

/// A session and the tensors that it always runs on.
struct BoundSession {
    binding: IoBinding,
    session: Session,
}

/// The copies to and from a CUDA device. ONNX Runtime 1.17 has no call that copies between devices, and the `ort`
/// crate's stand-in needs a later version, so sessions of `Identity` do the copying.
struct CudaTransfers {
    upload: BoundSession,
    download: BoundSession,
    /// It must outlive the tensors that it made, so it is declared after all the bindings that hold them.
    _device_memory: Allocator,
}

impl BoundSession {
    fn new(session: Session) -> Result<Self> {
        Ok(Self { binding: session.create_binding()?, session })
    }

    fn run(&mut self) -> Result<()> {
        self.session.run_binding(&self.binding)?;
        Ok(())
    }
}

impl Binding {
    /// For a session that reads and writes the host's memory.
    pub fn on_host(session: Session, signature: &Signature, batch_size: usize) -> Result<Self> {
        let mut this = Self::unbound(session, signature, batch_size)?;
        for (spec, tensor) in signature.outputs.iter().zip(&mut this.outputs) {
            this.network.binding.bind_output(&spec.name, tensor)?;
        }
        Ok(this)
    }

    /// For a session on a CUDA device. `cuda_session` makes a plain session there from a model.
    pub fn on_cuda(
        session: Session,
        signature: &Signature,
        batch_size: usize,
        cuda_session: impl Fn(&[u8]) -> Result<Session>,
    ) -> Result<Self> {
        let mut upload = BoundSession::new(cuda_session(&copying_model(&signature.inputs, batch_size))?)?;
        let mut download = BoundSession::new(cuda_session(&copying_model(&signature.outputs, batch_size))?)?;
        let mut this = Self::unbound(session, signature, batch_size)?;
        let device = MemoryInfo::new(AllocationDevice::CUDA, 0, AllocatorType::Device, MemoryType::Default)?;
        let device_memory = Allocator::new(&upload.session, device)?;
        for spec in &signature.inputs {
            let mut on_device = allocate(&device_memory, spec, batch_size)?;
            upload.binding.bind_output(copy_name(spec), &mut on_device)?;
            this.network.binding.bind_input(&spec.name, &on_device)?;
        }
        for (spec, on_host) in signature.outputs.iter().zip(&mut this.outputs) {
            let mut on_device = allocate(&device_memory, spec, batch_size)?;
            this.network.binding.bind_output(&spec.name, &mut on_device)?;
            download.binding.bind_input(&spec.name, &on_device)?;
            download.binding.bind_output(copy_name(spec), on_host)?;
        }
        this.transfers = Some(CudaTransfers { upload, download, _device_memory: device_memory });
        Ok(this)
    }

    fn unbound(session: Session, signature: &Signature, batch_size: usize) -> Result<Self> {
        let host = Allocator::default();
        let allocate_all =
            |specs: &[TensorSpec]| specs.iter().map(|spec| allocate(&host, spec, batch_size)).collect::<Result<_>>();
        Ok(Self {
            network: BoundSession::new(session)?,
            transfers: None,
            signature: signature.clone(),
            batch_size,
            inputs: allocate_all(&signature.inputs)?,
            outputs: allocate_all(&signature.outputs)?,
        })
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Evaluates up to a batch of images. The session always runs a whole batch, so shorter inputs are repeated.
    pub fn run(&mut self, inputs: &[Input], outputs: &mut [Output]) -> Result<()> {
        let batch = self.signature.arrange(inputs)?;
        let count = batch.count;
        ensure!(count <= self.batch_size, "the network takes {} images at a time, not {count}", self.batch_size);
        for (tensor, values) in self.inputs.iter_mut().zip(&batch.inputs) {
            fill(tensor, values)?;
        }
        self.evaluate()?;
        for Output { name, values } in outputs {
            let index = self.signature.output_index(name)?;
            let len = count * self.signature.outputs[index].len();
            ensure!(values.len() == len, "the output `{name}` has {len} values, not {}", values.len());
            let (_, computed) = self.outputs[index].try_extract_tensor::<f32>()?;
            values.copy_from_slice(&computed[..len]);
        }
        Ok(())
    }

    /// Runs once on placeholder inputs.
    pub fn warm_up(&mut self) -> Result<()> {
        for (spec, tensor) in self.signature.inputs.iter().zip(&mut self.inputs) {
            match spec.element_type {
                ElementType::F32 => fill(tensor, &Values::F32([1.0].as_slice().into()))?,
                // An integer is usually an index into a table, and every table has a row 0.
                ElementType::I64 => fill(tensor, &Values::I64([0].as_slice().into()))?,
            }
        }
        self.evaluate()
    }

    /// Computes the host's output tensors from its input tensors.
    fn evaluate(&mut self) -> Result<()> {
        let first = match &mut self.transfers {
            Some(transfers) => &mut transfers.upload,
            None => &mut self.network,
        };
        // Where the session's device is not the host, an input is copied when it is bound, so that is done each time.
        for (spec, tensor) in self.signature.inputs.iter().zip(&self.inputs) {
            first.binding.bind_input(&spec.name, tensor)?;
        }
        first.binding.synchronize_inputs()?;
        first.run()?;
        if let Some(transfers) = &mut self.transfers {
            self.network.run()?;
            transfers.download.run()?;
        }
        Ok(())
    }
}

fn allocate(memory: &Allocator, spec: &TensorSpec, batch_size: usize) -> Result<DynTensor> {
    let element_type = match spec.element_type {
        ElementType::F32 => TensorElementType::Float32,
        ElementType::I64 => TensorElementType::Int64,
    };
    Ok(DynTensor::new(memory, element_type, spec.batch_shape(batch_size))?)
}

/// Fills a tensor with as many repeats of `values` as it takes.
fn fill(tensor: &mut DynTensor, values: &Values) -> Result<()> {
    fn repeat<T: Copy>(values: &[T], destination: &mut [T]) {
        for part in destination.chunks_mut(values.len()) {
            part.copy_from_slice(&values[..part.len()]);
        }
    }
    match values {
        Values::F32(values) => repeat(values, tensor.try_extract_tensor_mut()?.1),
        Values::I64(values) => repeat(values, tensor.try_extract_tensor_mut()?.1),
    }
    Ok(())
}

fn copy_name(spec: &TensorSpec) -> String {
    format!("{}/copy", spec.name)
}

/// A model that copies each of these inputs to an output.
pub fn copying_model(specs: &[TensorSpec], batch_size: usize) -> Vec<u8> {
    let mut graph = GraphProto { name: "copy".into(), ..Default::default() };
    for spec in specs {
        let declare = |name: &str| {
            let dims = spec.batch_shape(batch_size).into_iter().map(onnx::fixed);
            onnx::value_info(name, onnx::element_code(spec.element_type), dims)
        };
        let copy = copy_name(spec);
        graph.node.push(onnx::node("Identity", &[&spec.name], &copy, &[]));
        graph.input.push(declare(&spec.name));
        graph.output.push(declare(&copy));
    }
    onnx::model(graph).encode_to_vec()
}
