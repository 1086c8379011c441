//! Where and how a network runs.

use std::sync::LazyLock;

use anyhow::Result;
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use crate::error::{Field, message, require};
use crate::kernels::InstructionSet;

const MOST_THREADS: usize = 1024;

/// What runs the network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Backend {
    /// fewstep's own kernels.
    #[default]
    Cpu,
    /// ONNX Runtime on the CPU.
    Ort,
    /// ONNX Runtime on an NVIDIA GPU.
    Cuda,
    /// ONNX Runtime with TensorRT on an NVIDIA GPU.
    Tensorrt,
    /// ONNX Runtime on any Vulkan GPU.
    Webgpu,
}

impl Backend {
    pub(crate) fn is_nvidia(self) -> bool {
        matches!(self, Self::Cuda | Self::Tensorrt)
    }
}

/// The bits of the network's weights, and the arithmetic of its matrix products.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Precision {
    /// half where that is faster or the model is large, otherwise f32.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// 16-bit weights, and the fastest 16-bit arithmetic of the device if it has any.
    Half,
    /// 8-bit weights, and 8-bit products where the CPU has them and the layer bears them.
    Int8,
}

/// Where and how a model runs. Start from `DeviceOptions::default()`, since fields may be added.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    /// What runs the network.
    pub backend: Backend,
    /// The arithmetic of the network.
    pub precision: Precision,
    /// CPU threads, if not one for each core.
    pub threads: Option<usize>,
    /// The CPU instructions to use, if not the fastest that this CPU has.
    pub instructions: Option<InstructionSet>,
    /// Whether to hold only the running layer's weights, and keep large feature maps on the disk. On ONNX Runtime,
    /// whether to hold one network at a time. That also happens when the model would not fit.
    pub low_memory: bool,
}

impl DeviceOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let threads = self.thread_count();
        require!(
            (1..=MOST_THREADS).contains(&threads),
            Field::Threads,
            " is {threads}, but must be from 1 to {MOST_THREADS}"
        );
        let backend = self.backend;
        if backend != Backend::Cpu {
            let only_cpu = message!(" applies to ", Field::Backend, " cpu, not {backend}");
            require!(self.instructions.is_none(), Field::Instructions, only_cpu);
            require!(self.precision != Precision::Int8, Field::Precision, " int8", only_cpu);
        }
        Ok(())
    }

    /// The number of threads that will be used.
    pub fn thread_count(&self) -> usize {
        // Counting the cores reads several files of the process's control group.
        static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
        self.threads.unwrap_or_else(|| *CORES)
    }
}
