//! The way from a component to a running network, and what this machine offers for that.

use anyhow::Result;

use super::network::Network;
use super::options::{Backend, DeviceOptions, Precision};
use super::threads::SharedPool;
use super::{cpu, ort};
use crate::bundle::{Component, Signature};
use crate::checkpoint::adapter::WeightChanges;
use crate::kernels::InstructionSet;
use crate::progress::Progress;

/// A back end with its options and its threads.
#[derive(Clone)]
pub struct Device {
    pub options: DeviceOptions,
    pub pool: SharedPool,
}

impl Device {
    pub fn new(options: DeviceOptions) -> Result<Self> {
        options.check()?;
        Ok(Self { pool: SharedPool::new(options.thread_count()), options })
    }

    /// Starts a component with these changes to its weights and this signature, for about `count` images at a time.
    pub fn load(
        &self,
        component: &Component,
        changes: &WeightChanges,
        signature: &Signature,
        count: usize,
        progress: &Progress,
    ) -> Result<Box<dyn Network + Send>> {
        match self.options.backend {
            Backend::Cpu => {
                let mut network = cpu::CpuNetwork::load(component, signature, &self.options, &self.pool, progress)?;
                network.adapt(component, changes, progress)?;
                Ok(Box::new(network))
            }
            _ => ort::load(component, changes, signature, count, &self.options, progress),
        }
    }

    /// Whether a denoiser may compute in 16 bits here.
    pub fn may_use_half(&self) -> bool {
        let options = &self.options;
        match (options.precision, options.backend) {
            (Precision::Auto | Precision::Half, Backend::Cpu) => {
                cpu::half_encoding(options.instructions.unwrap_or_else(InstructionSet::best)).is_some()
            }
            (Precision::Half, _) => true,
            (Precision::Auto, backend) => backend.is_nvidia(),
            (Precision::F32 | Precision::Int8, _) => false,
        }
    }
}

impl Backend {
    /// Starts the back end on a trivial model. Says which instructions or library it uses, or why it does not work.
    pub fn probe(self) -> Result<String> {
        match self {
            Self::Cpu => Ok(InstructionSet::best().to_string()),
            _ => ort::probe(self),
        }
    }
}

/// What the CPU back end finds on this machine.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct CpuInfo {
    /// The fastest instruction set.
    pub instructions: String,
    /// All the instruction sets that it has.
    pub available: Vec<String>,
    /// What `half` computes in, where it exists.
    pub half: Option<String>,
    /// The threads that are used by default.
    pub threads: usize,
    /// The level-2 cache of one core, which blocks of work are sized for.
    pub level2_cache_bytes: usize,
}

impl CpuInfo {
    /// Asks the CPU.
    pub fn detect() -> Self {
        let best = InstructionSet::best();
        Self {
            instructions: best.to_string(),
            available: InstructionSet::available().iter().map(InstructionSet::to_string).collect(),
            half: cpu::half_encoding(best),
            threads: DeviceOptions::default().thread_count(),
            level2_cache_bytes: crate::kernels::level2_cache_bytes(),
        }
    }
}
