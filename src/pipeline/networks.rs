//! A session's compiled networks, each started when it is first needed and kept while it fits the requests.

use anyhow::{Result, ensure};

use super::memory;
use super::model_files::ModelFiles;
use super::size::Size;
use super::tokenizers::Tokenizers;
use crate::backend::{Device, Network, Precision};
use crate::bundle::names::{DECODER, DENOISER};
use crate::bundle::{Bundle, Input, Manifest, Output, Signature};
use crate::checkpoint::adapter::{AdapterSet, WeightChanges};
use crate::error::{Field, message};
use crate::family::{Conditioning, Encoders};
use crate::progress::{Canceller, Progress};
use crate::tensor::all_finite;

/// All about a request that decides which networks run.
#[derive(Clone)]
pub struct Variant {
    pub files: ModelFiles,
    /// The model's, and then the request's.
    pub adapters: AdapterSet,
    pub size: Size,
    /// The length of the contexts that the denoiser takes.
    pub chunks: usize,
    /// Whether `f32` takes the place of `half`.
    pub needs_f32: bool,
    pub canceller: Option<Canceller>,
}

struct Running {
    component: String,
    needs_f32: bool,
    weights_hash: String,
    /// The key of the adapters' changes that it has.
    changes_key: String,
    signature: Signature,
    network: Box<dyn Network + Send>,
}

pub struct Networks {
    /// Its `low_memory` is what holds at the present size.
    device: Device,
    is_low_memory_asked: bool,
    /// The shape that the free memory was last compared with.
    checked_shape: Option<[usize; 3]>,
    progress: Progress,
    variant: Variant,
    running: Vec<Running>,
    tokenizers: Tokenizers,
    #[cfg(test)]
    starts: usize,
}

impl Networks {
    pub fn new(variant: Variant, device: Device, progress: Progress) -> Self {
        Self {
            is_low_memory_asked: device.options.low_memory,
            device,
            checked_shape: None,
            progress,
            variant,
            running: Vec::new(),
            tokenizers: Tokenizers::default(),
            #[cfg(test)]
            starts: 0,
        }
    }

    /// Makes all that follows serve this variant.
    pub fn select(&mut self, mut variant: Variant) {
        // The files that are in use may be a mended copy of the same.
        if variant.files.bundle().folder() == self.bundle().folder() {
            variant.files = self.variant.files.clone();
        }
        self.progress = self.progress.for_request(variant.canceller.as_ref());
        self.variant = variant;
        if self.checked_shape != Some(self.variant.size.sample_shape) {
            self.fit_memory();
        }
    }

    fn fit_memory(&mut self) {
        let shape = self.variant.size.sample_shape;
        self.checked_shape = Some(shape);
        // Those that were compiled for another size would count against the free memory.
        let manifest = self.variant.files.bundle().manifest();
        self.running
            .retain(|running| manifest.signature(&running.component, shape).is_ok_and(|own| own == running.signature));
        let options = &mut self.device.options;
        if !self.is_low_memory_asked {
            options.low_memory = memory::is_short(manifest, shape, options, &self.progress);
        }
    }

    pub fn variant(&self) -> &Variant {
        &self.variant
    }

    pub fn bundle(&self) -> &Bundle {
        self.variant.files.bundle()
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Calls `read` on the bundle, and again on a mended one if it finds damage in the cache.
    pub fn read<T>(&mut self, read: impl FnMut(&Bundle) -> Result<T>) -> Result<T> {
        self.variant.files.read(&self.progress, read)
    }

    /// A component, started for `count` images at a time unless it is already running. With little memory, it is
    /// the only one that is.
    pub fn get(&mut self, component: &str, signature: Signature, count: usize) -> Result<&mut dyn Network> {
        let needs_f32 = self.variant.needs_f32;
        let weights_hash = self.bundle().component(component)?.info.weights_hash.clone();
        let place = self.running.iter().position(|running| running.component == component);
        let fitting = place.map(|index| self.running.swap_remove(index)).filter(|running| {
            running.signature == signature && running.weights_hash == weights_hash && running.needs_f32 == needs_f32
        });
        if self.device.options.low_memory {
            self.running.clear();
        }
        let changes = self.variant.adapters.changes(component);
        let adapted = fitting.map(|running| self.adapt(running, &changes)).transpose()?.flatten();
        let running = match adapted {
            Some(running) => running,
            None => {
                let network = self.start(component, &changes, &signature, count)?;
                let changes_key = changes.key().into();
                Running { component: component.into(), needs_f32, weights_hash, changes_key, signature, network }
            }
        };
        let index = self.running.len();
        self.running.push(running);
        Ok(self.running[index].network.as_mut())
    }

    /// The network with these changes in place of its own, unless it must be started again for that.
    fn adapt(&mut self, mut running: Running, changes: &WeightChanges) -> Result<Option<Running>> {
        if running.changes_key == changes.key() {
            return Ok(Some(running));
        }
        let progress = self.progress.clone();
        let is_adapted =
            self.read(|bundle| running.network.adapt(bundle.component(&running.component)?, changes, &progress))?;
        Ok(is_adapted.then(|| Running { changes_key: changes.key().into(), ..running }))
    }

    fn start(
        &mut self,
        component: &str,
        changes: &WeightChanges,
        signature: &Signature,
        count: usize,
    ) -> Result<Box<dyn Network + Send>> {
        #[cfg(test)]
        {
            self.starts += 1;
        }
        let mut device = self.device.clone();
        if self.variant.needs_f32 {
            device.options.precision = Precision::F32;
        }
        let progress = self.progress.clone();
        self.read(|bundle| device.load(bundle.component(component)?, changes, signature, count, &progress))
    }

    /// Unmaps the networks that only prepare a request.
    pub fn release_encoders(&mut self) {
        self.running.retain(|running| running.component == DENOISER || running.component == DECODER);
    }

    /// Runs a component on one image, and returns its output of this name.
    pub fn run_for(&mut self, component: &str, input: Input, output: &str) -> Result<Vec<f32>> {
        let outputs = self.run(component, &[input])?;
        let wanted = outputs.iter().find(|values| values.name == output);
        let wanted = wanted.ok_or_else(|| anyhow::anyhow!("the {component} network has no output `{output}`"))?;
        Ok(wanted.values.to_floats().into_owned())
    }
}

impl Encoders for Networks {
    fn manifest(&self) -> &Manifest {
        self.bundle().manifest()
    }

    fn progress(&self) -> &Progress {
        &self.progress
    }

    fn tokenise(&mut self, file: &str, text: &str) -> Result<Vec<u32>> {
        self.tokenizers.tokenise(self.variant.files.bundle(), file, text)
    }

    fn run(&mut self, component: &str, inputs: &[Input]) -> Result<Conditioning> {
        let signature = self.manifest().signature(component, self.variant.size.sample_shape)?;
        let specs = signature.outputs.clone();
        let mut buffers: Vec<Vec<f32>> = specs.iter().map(|spec| vec![0.0; spec.len()]).collect();
        let mut outputs: Vec<Output> =
            specs.iter().zip(&mut buffers).map(|(spec, values)| Output { name: &spec.name, values }).collect();
        self.progress.check()?;
        self.get(component, signature, 1)?.run(inputs, &mut outputs)?;
        ensure!(
            buffers.iter().all(|values| all_finite(values)),
            message!("the {component} network returned NaN or infinity; try ", Field::Precision, " f32")
        );
        Ok(specs.into_iter().zip(buffers).map(|(spec, values)| Input::floats(spec.name, values)).collect())
    }
}

#[cfg(all(test, feature = "text"))]
mod tests {
    use crate::{Adapter, LoadOptions, Model, Request};

    #[test]
    fn no_network_is_started_again_for_another_prompt() {
        let bundle = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/bundle-v2");
        let mut session = Model::load(bundle, LoadOptions::default()).unwrap().session().unwrap();
        for prompt in ["a cat", "a dog", "a cat"] {
            session.generate(&Request { prompt: Some(prompt.into()), steps: Some(1), ..Default::default() }).unwrap();
        }
        assert_eq!(session.networks.starts, 3);
    }

    #[test]
    fn no_network_is_started_again_for_other_adapters() {
        let fixtures = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
        let adapter = Adapter::new(fixtures.join("adapter-0.3.0-fp16.safetensors"));
        let mut session = Model::load(fixtures.join("bundle-v3"), LoadOptions::default()).unwrap().session().unwrap();
        let images = [0.0, 1.0, 0.5, 1.0, 0.0].map(|strength| {
            let adapters = vec![adapter.clone().with_strength(strength)];
            let request = Request { prompt: Some("a cat".into()), steps: Some(1), adapters, ..Default::default() };
            session.generate(&request).unwrap()
        });
        assert_eq!(session.networks.starts, 3);
        assert!(images[0] == images[4] && images[1] == images[3]);
        assert!(images[0] != images[1] && images[1] != images[2]);
    }
}
