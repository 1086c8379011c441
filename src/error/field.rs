//! The fields of the library's options, as messages name them.

/// A field of a struct of options. It is displayed as its name in that struct.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant is documented as the field that it names")]
pub enum Field {
    // Of `Request`.
    Count,
    Seed,
    Width,
    Height,
    Steps,
    Sampler,
    Spacing,
    Eta,
    Degree,
    Variance,
    Image,
    Strength,
    Mask,
    Prompt,
    NegativePrompt,
    CfgScale,
    PlainPrompt,
    ClipSkip,
    ControlImage,
    ControlStrength,
    Adapters,

    // Of `Model::load` and `LoadOptions`.
    Model,
    Lora,
    LoraDir,
    Embeddings,
    Vae,
    ControlNet,

    // Of `DeviceOptions`.
    Backend,
    Precision,
    Threads,
    Instructions,
    LowMemory,

    // Of `ScheduleOptions`.
    SchedulerConfig,
    BetaSchedule,
    BetaStart,
    BetaEnd,
    TrainTimesteps,
    Prediction,

    // Of `Training`.
    Data,
    Output,
    Iterations,
    BatchSize,
    LearningRate,
    LoraRank,
    FromScratch,
    Process,
    Blur,
    CheckpointEvery,
    StopAt,

    // Of `SolverOptions`.
    Trajectories,
    Grids,
    Times,
    Refine,
    Resume,

    // Of `picture::Encoding`.
    Palette,

    // Of `BenchOptions`.
    Component,
    Runs,

    // A remedy may lie in another operation than the one that failed. These name the operation too.
    #[strum(serialize = "SolverOptions::steps")]
    TuneSteps,
    #[strum(serialize = "Tuner::estimate_variances")]
    TuneVariance,
    #[strum(serialize = "Training::variance")]
    TrainVariance,
    #[strum(serialize = "ExportOptions::pack")]
    ExportPack,
    #[strum(serialize = "ExportOptions::pack_tensorrt")]
    ExportPackTensorrt,
}
