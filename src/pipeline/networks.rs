//! A bundle's networks, each started when it is first needed.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use crate::Progress;
use crate::backend::{self, DeviceOptions, Network};
use crate::bundle::onnx::Signature;
use crate::bundle::{Bundle, Role};

pub struct Networks {
    pub bundle: Bundle,
    pub device: DeviceOptions,
    pub progress: Progress,
    running: BTreeMap<Role, (Signature, Box<dyn Network + Send>)>,
}

impl Networks {
    pub fn new(bundle: Bundle, device: DeviceOptions, progress: Progress) -> Self {
        Self { bundle, device, progress, running: BTreeMap::new() }
    }

    /// The network, started for `count` images at a time unless it is already running. With little
    /// memory, it is the only one that is.
    pub fn get(&mut self, role: Role, signature: Signature, count: usize) -> Result<&mut dyn Network> {
        let running = self.running.remove(&role).filter(|(started, _)| *started == signature);
        if self.device.low_memory {
            self.running.clear();
        }
        let running = running.map_or_else(
            || -> Result<_> {
                let network = self.bundle.networks().find(|network| network.role == role);
                let network = network
                    .with_context(|| format!("this model has no {role} network; export a checkpoint that has one"))?;
                Ok((signature.clone(), backend::load(network, &signature, count, &self.device, &self.progress)?))
            },
            Ok,
        )?;
        Ok(self.running.entry(role).or_insert(running).1.as_mut())
    }

    /// Runs a network other than the denoiser on one input, for samples of `shape`.
    pub fn run(&mut self, role: Role, shape: [usize; 3], input: &[f32]) -> Result<Vec<f32>> {
        let signature = self.bundle.manifest().signature_of(role, shape);
        let mut output = vec![0.0; signature.output_len(0)];
        self.progress.check()?;
        self.get(role, signature, 1)?.run(&[input], &mut [&mut output])?;
        anyhow::ensure!(
            output.iter().all(|value| value.is_finite()),
            "the {role} network returned NaN or infinity; try --precision f32"
        );
        Ok(output)
    }

    /// Unmaps the networks that only prepare a request.
    pub fn stop_encoders(&mut self) {
        self.running.retain(|role, _| matches!(role, Role::Denoiser | Role::Decoder));
    }
}
