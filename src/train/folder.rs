//! A run's output folder. It is a bundle from the first step on, with the run's own files in `training/`.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::options::Identity;
use super::state::State;
use crate::backend::cpu::tape::Parameters;
use crate::bundle::tables::Tables;
use crate::bundle::{BundleWriter, Manifest, Role, cache, files, head_output, onnx};
use crate::error::require;
use crate::export::{adapter, head};
use crate::pipeline::Pipeline;
use crate::pipeline::photo::Decoding;
use crate::{InvalidRequest, Sampler, Variance};

const FORMAT_VERSION: u64 = 2;
const TRAINING: &str = "training";
const RUN: &str = "run.json";
const CHECKPOINT: &str = "checkpoint.bin";
pub const ADAPTER: &str = "adapter.safetensors";

#[derive(Serialize, Deserialize)]
struct Run {
    format_version: u64,
    finished: bool,
    /// It decides the order of sums, and may have turned itself on.
    #[serde(default)]
    low_memory: bool,
    #[serde(flatten)]
    identity: Identity,
}

pub struct RunFolder {
    output: PathBuf,
    /// The run that is there, and the lock that keeps it ours.
    held: Option<(Run, File)>,
}

fn write_run(folder: &Path, run: &Run) -> Result<()> {
    files::write_whole(&folder.join(RUN), |file| Ok(writeln!(file, "{}", serde_json::to_string_pretty(run)?)?))
}

impl RunFolder {
    /// Refuses a folder that holds anything but an unfinished run, or that lies within the `source` model.
    pub fn open(output: &Path, source: Option<&Path>) -> Result<Self> {
        let mut folder = Self { output: output.into(), held: None };
        let existing = std::path::absolute(output)?.ancestors().find_map(|folder| folder.canonicalize().ok());
        let is_within = source
            .and_then(|source| source.canonicalize().ok())
            .zip(existing)
            .is_some_and(|(source, existing)| existing.starts_with(source));
        require!(
            !is_within,
            "--output {} lies in the model that is being trained; choose a folder outside it",
            output.display()
        );
        if folder.files().join(RUN).exists() {
            folder.hold()?
        } else {
            files::require_free(output)?
        }
        Ok(folder)
    }

    fn hold(&mut self) -> Result<()> {
        let (own, output) = (self.files(), self.output.display());
        let fields = files::read_versioned(&own.join(RUN), FORMAT_VERSION)?;
        let run: Run = files::parse(fields)
            .with_context(|| format!("{} is damaged; choose another --output", own.join(RUN).display()))?;
        require!(
            !run.finished,
            "{output} already holds a finished model; choose another --output, and pass this one to --model to train it further"
        );
        let lock = File::create(own.join(cache::LOCK)).with_context(|| files::cannot_write(&own))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another fewstep is training in {output}; wait for it, or choose another --output")
            }
            locked => locked
                .map_err(std::io::Error::from)
                .and_then(|()| cache::remove_abandoned(&own))
                .with_context(|| files::cannot_write(&own))?,
        }
        self.held = Some((run, lock));
        Ok(())
    }

    /// The folder of the run's own files.
    pub fn files(&self) -> PathBuf {
        self.output.join(TRAINING)
    }

    /// Whether the unfinished run began with little memory.
    pub fn low_memory(&self) -> Option<bool> {
        self.held.as_ref().map(|(run, _)| run.low_memory)
    }

    /// A run of format 1 goes on with its pictures as it began with them.
    pub fn decoding(&self) -> Decoding {
        let is_first_format = self.held.as_ref().is_some_and(|(run, _)| run.format_version == 1);
        if is_first_format { Decoding::Raw } else { Decoding::AsSeen }
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.files().join(CHECKPOINT)
    }

    /// The nearest folder that exists, which is on the output's disk.
    pub fn nearest(&self) -> &Path {
        self.output.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new("."))
    }

    /// Creates the folder, or checks that the run in it is this one.
    pub fn begin(&mut self, identity: Identity, model: &Pipeline, state: &mut State) -> Result<()> {
        if let Some((run, _)) = &self.held {
            return run.identity.difference(&identity).map_or(Ok(()), |option| {
                let output = self.output.display();
                Err(InvalidRequest(format!("{output} holds an unfinished run with another {option}; repeat that run's command, or choose another --output")).into())
            });
        }
        let writer = BundleWriter::new(&self.output)?;
        let manifest = self.write_model(&writer, model, state, identity.variance)?;
        writer.copy_rest(model.bundle())?;
        writer.describe(manifest)?;
        std::fs::create_dir(writer.folder().join(TRAINING)).with_context(|| files::cannot_write(&self.output))?;
        write_run(
            &writer.folder().join(TRAINING),
            &Run { format_version: FORMAT_VERSION, finished: false, low_memory: model.device().low_memory, identity },
        )?;
        writer.finish()?;
        self.hold()
    }

    /// Makes the moving average the folder's model.
    pub fn publish(&self, model: &Pipeline, state: &mut State) -> Result<()> {
        let writer = BundleWriter::within(&self.files(), &self.output)?;
        let head = self.held.as_ref().and_then(|(run, _)| run.identity.variance);
        writer.describe(self.write_model(&writer, model, state, head)?)?;
        writer.update()
    }

    fn write_model(
        &self,
        writer: &BundleWriter,
        model: &Pipeline,
        state: &mut State,
        head: Option<Variance>,
    ) -> Result<Manifest> {
        let (mut manifest, mut graph) = (model.manifest().clone(), model.bundle().denoiser().graph()?);
        let (mut out, mut merged) = (writer.network(Role::Denoiser)?, Vec::new());
        state.averaged = true;
        match head.map(head_output) {
            None => head::remove_all(&mut graph, &mut manifest),
            // A head lies in the graph, so the weights keep their hash and their fitted solvers.
            Some(head) => {
                let tensors = graph.graph.get_or_insert_default().initializer.iter_mut();
                for tensor in tensors.filter(|tensor| tensor.name.starts_with(&head)) {
                    let name = &tensor.name;
                    *tensor = onnx::tensor(name, onnx::FLOAT, state.base.shape(name), state.values(name, &mut merged));
                }
            }
        }
        out.add_all(&mut graph, &state.base, |name, _, values| {
            match (state.tensors.contains_key(name), state.rank) {
                (false, _) => {}
                (true, None) => *values = state.factors(name)[0].into(),
                (true, Some(rank)) => adapter::merge(values.to_mut(), state.factors(name), rank, 1.0)?,
            }
            Ok(())
        })?;
        if state.rank.is_some() {
            let layers = state.tensors.keys().map(|name| (name.as_str(), state.base.shape(name), state.factors(name)));
            adapter::write(&writer.folder().join(ADAPTER), model.manifest(), layers)?;
        }
        manifest.record(Role::Denoiser, out.finish(&graph)?);
        manifest.name = std::path::absolute(&self.output)?.file_name().unwrap_or_default().to_string_lossy().into();
        (manifest.sample_shape, manifest.schedule) = (model.sample_shape(), model.schedule().config().clone());
        manifest.defaults = model.defaults(Sampler::Auto);
        // The weights have now been trained on this schedule, whatever the first ones were.
        manifest.assumed.retain(|assumption| !assumption.is_about_schedule());
        Ok(manifest)
    }

    /// Copies what `tune` has learnt about a network that training has left as it was.
    pub fn carry_tables(&self, source: &Tables) -> Result<()> {
        source.copy_to(&self.output)
    }

    /// Marks the published model as final, and frees the checkpoint's space.
    pub fn finish(mut self) -> Result<()> {
        if let Some((mut run, _lock)) = self.held.take() {
            run.finished = true;
            write_run(&self.files(), &run)?;
            // The model is complete whether or not these go.
            [CHECKPOINT, cache::LOCK].iter().for_each(|name| _ = std::fs::remove_file(self.files().join(name)));
        }
        Ok(())
    }
}
