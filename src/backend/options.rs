//! Where and how a network runs.

use anyhow::Result;
use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use crate::error::require;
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

/// The arithmetic of the network's matrix products.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Precision {
    /// half where that is faster, otherwise f32.
    #[default]
    Auto,
    /// 32-bit floats.
    F32,
    /// The fastest 16-bit arithmetic of the device.
    Half,
    /// Bytes in the layers that bear them, and half in the others.
    Int8,
}

/// Where and how a model runs. Start from `DeviceOptions::default()`, since fields may be added.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Device"))]
pub struct DeviceOptions {
    /// What runs the network
    #[cfg_attr(feature = "cli", arg(long, default_value_t, value_name = "NAME"))]
    pub backend: Backend,
    /// The arithmetic of the network
    #[cfg_attr(feature = "cli", arg(long, default_value_t, value_name = "NAME"))]
    pub precision: Precision,
    /// CPU threads [default: one for each core]
    #[cfg_attr(feature = "cli", arg(short, long, value_name = "N"))]
    pub threads: Option<usize>,
    /// The CPU instructions to use [default: the fastest that this CPU has]
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME"))]
    pub instructions: Option<InstructionSet>,
    /// Hold only the running layer's weights, and keep large feature maps on the disk [default: when the model would not fit]
    #[cfg_attr(feature = "cli", arg(long))]
    pub low_memory: bool,
}

impl DeviceOptions {
    pub(crate) fn check(&self) -> Result<()> {
        let threads = self.thread_count();
        require!((1..=MOST_THREADS).contains(&threads), "--threads is {threads}, but must be from 1 to {MOST_THREADS}");
        require!(
            self.instructions.is_none() || self.backend == Backend::Cpu,
            "--instructions applies to --backend cpu, not {}",
            self.backend
        );
        require!(
            self.precision != Precision::Int8 || self.backend == Backend::Cpu,
            "--precision int8 applies to --backend cpu, not {}",
            self.backend
        );
        require!(
            !self.low_memory || self.backend == Backend::Cpu,
            "--low-memory applies to --backend cpu, not {}",
            self.backend
        );
        Ok(())
    }

    /// The number of threads that will be used.
    pub fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }
}
