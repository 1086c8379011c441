//! Training on the device: all weights, a LoRA adapter, a variance head, or a new network.

mod checkpoint;
mod data;
mod folder;
mod log;
mod objective;
mod options;
mod run;
mod state;
mod trainer;

#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::Result;

use self::data::Dataset;
use self::folder::RunFolder;
use self::options::Identity;
use self::run::Run;
use self::trainer::Trainer;
use crate::bundle::cache;
use crate::error::require;
use crate::export::{Base, head};
use crate::pipeline::Pipeline;
use crate::process::USUAL_BLUR;
use crate::{Backend, LoadOptions};

pub use options::{Process, Training};
pub use run::Trained;

const USUAL_RANK: usize = 8;

/// Trains `model`, or a new network, and writes the result as a bundle. The same call resumes a run
/// that was stopped or killed, and reaches the same weights.
pub fn finetune(model: impl AsRef<Path>, options: LoadOptions, training: &Training) -> Result<Trained> {
    let (progress, backend, has_adapter) = (options.progress.clone(), options.device.backend, options.lora.is_some());
    let is_asked_for_little = options.device.low_memory;
    training.check()?;
    options.device.check()?;
    require!(backend == Backend::Cpu, "--backend is {backend}, but training runs only on cpu");
    require!(
        !has_adapter || training.lora_rank.is_none(),
        "an adapter of --lora-rank would not hold --lora; give only one of them"
    );
    let mut folder = RunFolder::open(&training.output, training.from_scratch.is_none().then_some(model.as_ref()))?;
    let base = match &training.from_scratch {
        Some(config) => Base::Untrained { config: config.clone(), seed: training.seed },
        None => Base::Model(model.as_ref().into()),
    };
    let mut model = Pipeline::open(base, options)?;
    model.networks().check_weights()?;
    let mut training = training.clone();
    if model.manifest().text.is_some() && training.variance.is_none() {
        require!(
            !has_adapter,
            "a model that takes a prompt trains an adapter, which would not hold --lora; leave that out"
        );
        training.lora_rank.get_or_insert(USUAL_RANK);
    }
    let training = &training;
    let (tables, mut schedule) = (model.tables(), model.schedule().config().clone());
    match training.process {
        Some(Process::Blurring) => schedule.blur = training.blur.or(schedule.blur).or(Some(USUAL_BLUR)),
        Some(Process::Ddpm) => schedule.blur = None,
        None => {}
    }
    if let Some(head) = training.variance {
        require!(
            schedule.blur.is_none() && schedule.process() == model.manifest().schedule.process(),
            "--variance {head} leaves the network as it is, so it needs the model's own process, without blur"
        );
        let with_head = cache::repairing(&progress, || {
            let bundle = head::add(model.bundle(), head, &progress)?;
            bundle.check_weights().map(|()| bundle)
        })?;
        model.change(with_head, &schedule)?;
    } else {
        model.change(model.bundle().clone(), &schedule)?;
    }

    let low_memory = is_asked_for_little || folder.low_memory().unwrap_or(model.device().low_memory);
    let tape = trainer::tape(&model, training, low_memory)?;
    let (trained, all) = (tape.trained().values().sum::<usize>(), model.manifest().parameters);
    let data = Dataset::read(&mut model, training, folder.decoding(), folder.nearest())?;
    let verb = if training.lora_rank.is_some() { "adapting" } else { "training" };
    progress.note(&format!("{verb} {trained} of {all} weights in {} precision", tape.precision()));
    let mut trainer = Trainer::new(&model, training, tape)?;
    let Training { batch_size, seed, lora_rank, variance, .. } = *training;
    let (hash, size) = (model.manifest().weights_hash.clone(), model.sample_shape());
    let identity =
        Identity { model: hash, data: data.hash.clone(), size, schedule, batch_size, seed, lora_rank, variance };
    folder.begin(identity, &model, &mut trainer.state)?;
    if variance.is_some() {
        folder.carry_tables(&tables)?;
    }
    Run::resume(model, training, trainer, data, folder)?.complete()
}
