//! A bundle's networks, each started when it is first needed.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::Progress;
use crate::backend::{self, DeviceOptions, Network, Precision};
use crate::bundle::onnx::Signature;
use crate::bundle::{Bundle, Component, Role, Weights, cache};
use crate::export::Origin;

pub struct Networks {
    pub bundle: Bundle,
    /// What the bundle is made again from, if it is cached and its weights turn out to be damaged.
    origin: Option<Origin>,
    pub device: DeviceOptions,
    pub progress: Progress,
    /// Whether `f32` has taken the place of `half`.
    is_widened: bool,
    running: BTreeMap<Role, (Signature, Box<dyn Network + Send>)>,
}

impl Networks {
    pub fn new(bundle: Bundle, origin: Option<Origin>, device: DeviceOptions, progress: Progress) -> Self {
        Self { bundle, origin, device, progress, is_widened: false, running: BTreeMap::new() }
    }

    /// Runs in `f32` from now on what would run in `half`. Returns whether that changes anything.
    pub fn widen(&mut self) -> bool {
        let is_half = self.running.values().any(|(_, network)| network.precision() == Precision::Half);
        if !is_half || self.device.precision == Precision::Int8 {
            return false;
        }
        self.progress.note("the text encoder's values are too large for half, so this model runs in f32");
        self.is_widened = true;
        self.running.clear();
        true
    }

    /// Calls `read` on a network, and again on a mended bundle if it finds damage in a cached one.
    fn read<T>(&mut self, role: Role, read: impl Fn(&Component) -> Result<T>) -> Result<T> {
        let mut is_first = true;
        cache::repairing(&self.progress, || {
            if let Some(origin) = self.origin.as_ref().filter(|_| !is_first) {
                let remade = origin.open(&self.progress)?;
                ensure!(remade.key()? == self.bundle.key()?, "the model's files have changed; load it again");
                self.bundle = remade;
            }
            is_first = false;
            let network = self.bundle.networks().find(|network| network.role == role);
            read(
                network
                    .with_context(|| format!("this model has no {role} network; export a checkpoint that has one"))?,
            )
        })
    }

    pub fn weights(&mut self, role: Role) -> Result<Weights> {
        self.read(role, Component::weights)
    }

    /// Checks all the weights now, for work that reads them without asking here.
    pub fn check_weights(&mut self) -> Result<()> {
        let roles: Vec<Role> = self.bundle.networks().map(|network| network.role).collect();
        roles.into_iter().try_for_each(|role| self.weights(role).map(drop))
    }

    /// The network, started for `count` images at a time unless it is already running. With little
    /// memory, it is the only one that is.
    pub fn get(&mut self, role: Role, signature: Signature, count: usize) -> Result<&mut dyn Network> {
        let running = self.running.remove(&role).filter(|(started, _)| *started == signature);
        if self.device.low_memory {
            self.running.clear();
        }
        let running = match running {
            Some(running) => running,
            None => {
                let mut device = self.device.clone();
                if self.is_widened {
                    device.precision = Precision::F32;
                }
                let progress = self.progress.clone();
                let network =
                    self.read(role, |network| backend::load(network, &signature, count, &device, &progress))?;
                (signature, network)
            }
        };
        Ok(self.running.entry(role).or_insert(running).1.as_mut())
    }

    /// Runs a network other than the denoiser on one input, for samples of `shape`.
    pub fn run(&mut self, role: Role, shape: [usize; 3], input: &[f32]) -> Result<Vec<f32>> {
        let signature = self.bundle.manifest().signature_of(role, shape);
        let mut output = vec![0.0; signature.output_len(0)];
        self.progress.check()?;
        self.get(role, signature, 1)?.run(&[input], &mut [&mut output])?;
        ensure!(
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
