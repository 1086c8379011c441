//! From a model and the options to a run that is ready to take steps.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::data::Dataset;
use super::folder::RunFolder;
use super::identity::Identity;
use super::mode::Mode;
use super::options::{Process, Training};
use super::run::{Run, Trained};
use super::trainer::{self, Trainer};
use crate::backend::Backend;
use crate::error::{Field, require};
use crate::family::Untrained;
use crate::pipeline::{Base, LoadOptions, LoadedModel, Session};
use crate::process::{ScheduleConfig, USUAL_BLUR};

/// Trains `model`, or a new network, and writes the result as a bundle. The same call resumes a run
/// that was stopped or killed, and reaches the same weights.
pub fn finetune(model: impl AsRef<Path>, options: LoadOptions, training: &Training) -> Result<Trained> {
    let progress = &options.progress;
    training.check()?;
    let mode = Mode::requested(training)?;
    check_load_options(&options, mode)?;
    let base = match &training.from_scratch {
        Some(config) => Base::Untrained(Untrained { config: config.clone(), seed: training.seed }),
        None => Base::Model(model.as_ref().into()),
    };
    let mut folder = RunFolder::open(&training.output, (mode != Mode::FromScratch).then_some(model.as_ref()))?;

    let model = LoadedModel::open(base, &options)?;
    let mode = mode.for_family(model.family);
    require!(
        !model.has_adapters() || mode.lora_rank().is_none(),
        "a model that takes a prompt trains an adapter, which would not hold ",
        Field::Lora,
        "; leave that out"
    );
    let model = model.with_adapters_merged(progress)?;
    let first_tables = model.tables();
    let schedule = schedule_to_train(&model, training, mode)?;
    let model = model.for_training(schedule.clone(), mode.head(), progress)?;
    let mut session = Session::new(Arc::new(model), options.device.clone(), progress.clone())?;
    session.select_own_variant();

    let low_memory = options.device.low_memory || folder.low_memory().unwrap_or(session.device().low_memory);
    let tape = trainer::tape(&session, training, mode, low_memory)?;
    let data = Dataset::read(&mut session, training, folder.decoding(), folder.nearest())?;
    let verb = if mode.lora_rank().is_some() { "adapting" } else { "training" };
    let trained: usize = tape.trained().values().sum();
    let all = session.manifest().parameters;
    progress.note(format!("{verb} {trained} of {all} weights in {} precision", tape.precision()));
    let mut trainer = Trainer::new(&session, training, mode, tape)?;

    let identity = Identity {
        model: session.manifest().weights_hash.clone(),
        data: data.hash.clone(),
        size: session.sample_shape(),
        schedule,
        batch_size: training.batch_size,
        seed: training.seed,
        lora_rank: mode.lora_rank(),
        variance: mode.head(),
    };
    folder.begin(identity, &session, &mut trainer.state)?;
    // A head leaves the network as it was, so what `tune` has learnt about that still holds.
    if mode.head().is_some() {
        first_tables.copy_to(&training.output)?;
    }
    Run::resume(session, training, trainer, data, folder)?.complete()
}

fn check_load_options(options: &LoadOptions, mode: Mode) -> Result<()> {
    options.device.check()?;
    let backend = options.device.backend;
    require!(backend == Backend::Cpu, Field::Backend, " is {backend}, but training runs only on cpu");
    require!(
        options.lora.is_none() && options.adapters.is_empty() || mode.lora_rank().is_none(),
        "an adapter of ",
        Field::LoraRank,
        " would not hold ",
        Field::Lora,
        "; give only one of them"
    );
    Ok(())
}

fn schedule_to_train(model: &LoadedModel, training: &Training, mode: Mode) -> Result<ScheduleConfig> {
    let mut schedule = model.schedule.config().clone();
    match training.process {
        Some(Process::Blurring) => schedule.blur = training.blur.or(schedule.blur).or(Some(USUAL_BLUR)),
        Some(Process::Ddpm) => schedule.blur = None,
        None => {}
    }
    if let Some(head) = mode.head() {
        require!(
            schedule.blur.is_none() && schedule.process() == model.manifest().schedule.process(),
            Field::Variance,
            " {head} leaves the network as it is, so it needs the model's own process, without blur"
        );
    }
    Ok(schedule)
}
