//! What a resumed run must share with the run that it continues. It is stored in `run.json`.

use serde::{Deserialize, Serialize};

use crate::error::{Field, Message, message};
use crate::process::ScheduleConfig;
use crate::sampler::Variance;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// The hash of the first weights.
    pub model: String,
    /// The hash of the pictures as they are read, and of their captions.
    pub data: String,
    pub size: [usize; 3],
    pub schedule: ScheduleConfig,
    pub batch_size: usize,
    pub seed: u64,
    pub lora_rank: Option<usize>,
    pub variance: Option<Variance>,
}

impl Identity {
    /// The option in which two runs differ.
    pub fn difference(&self, other: &Self) -> Option<Message> {
        let checks = [
            (self.seed == other.seed, message!(Field::Seed)),
            (self.variance == other.variance, message!(Field::Variance)),
            (self.model == other.model, message!(Field::Model)),
            (self.size == other.size, message!(Field::Width, " or ", Field::Height)),
            (self.data == other.data, message!(Field::Data)),
            (self.schedule.process() == other.schedule.process(), message!(Field::Process, " or schedule")),
            (self.batch_size == other.batch_size, message!(Field::BatchSize)),
            (self.lora_rank == other.lora_rank, message!(Field::LoraRank)),
        ];
        checks.into_iter().find_map(|(is_same, option)| (!is_same).then_some(option))
    }
}
