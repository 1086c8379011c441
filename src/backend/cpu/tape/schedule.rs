//! The order of a forward and a backward pass, and where everything lies meanwhile.
//!
//! Maps, their gradients and the weights' gradients share one arena. The weights' gradients grow as the backward pass
//! frees the maps, so the peak is near the larger of the two and not their sum.

use std::collections::BTreeMap;
use std::ops::Range;

use super::trained::Trained;
use crate::backend::cpu::arena::{self, LiveRange, Place};
use crate::backend::cpu::operand::MapId;
use crate::backend::cpu::ops::Op;
use crate::backend::cpu::program::Program;
use crate::backend::cpu::step::Step;

#[derive(Clone, Copy)]
pub enum Action {
    /// Computes a step's output into the place at `start`.
    Forward {
        step: usize,
        start: usize,
    },
    Backward {
        step: usize,
    },
}

pub struct Schedule {
    /// Images in one pass.
    pub images: usize,
    pub forward: Vec<Action>,
    /// It includes the forward steps that are computed again.
    pub backward: Vec<Action>,
    /// Where each map's gradient lies.
    pub gradients: Vec<Place>,
    /// Where each trained tensor's gradient lies.
    pub tensor_gradients: BTreeMap<String, Range<usize>>,
    pub arena_len: usize,
}

pub struct Planner<'a> {
    pub program: &'a Program,
    pub sizes: &'a [Place],
    pub outputs: &'a [MapId],
    pub requires_grad: &'a [bool],
    pub trained: &'a Trained,
    /// Whether the tensors' gradients are needed after their own layer.
    pub keeps_gradients: bool,
    pub batch_size: usize,
}

impl Planner<'_> {
    /// The fastest schedule whose maps fit in `budget` floats, or else the smallest.
    pub fn schedule(&self, budget: usize) -> Schedule {
        let maps_only = Planner { trained: &Trained::new(), ..*self };
        let len_for_one_image = |parts: usize| maps_only.plan(1, parts).arena_len;
        let most_images = budget / len_for_one_image(1).max(1);
        if most_images > 0 {
            let passes = self.batch_size.div_ceil(most_images);
            return self.plan(self.batch_size.div_ceil(passes), 1);
        }
        // All that fit count as equally small, so the first of them wins.
        let parts = [2, 4, 8, 16, 32].into_iter().min_by_key(|&parts| len_for_one_image(parts).max(budget));
        self.plan(1, parts.unwrap_or(1))
    }

    /// The part that each step is in, when they are cut into `parts` with equally much output.
    fn cut(&self, parts: usize) -> Vec<usize> {
        let lens = self.program.steps.iter().map(|step| self.sizes[step.output].len());
        let total: usize = lens.clone().sum();
        let mut done = 0;
        let part_of_next = |len: usize| {
            done += len;
            (done - 1) * parts / total
        };
        lens.map(part_of_next).collect()
    }

    /// Both passes, with gradient checkpointing: of each part but the last, only the maps that later parts read are
    /// kept, and the others are computed again before its backward pass. No place has a start yet.
    fn actions(&self, parts: usize) -> Vec<Action> {
        let steps = &self.program.steps;
        let part_of_step = self.cut(parts);
        let mut last_part_to_read = vec![0; self.sizes.len()];
        for (step, &part) in steps.iter().zip(&part_of_step) {
            step.op.inputs().into_iter().for_each(|map| last_part_to_read[map] = part);
        }
        self.outputs.iter().for_each(|&map| last_part_to_read[map] = parts);

        let forward = |step| Action::Forward { step, start: 0 };
        let mut actions: Vec<Action> = (0..steps.len()).map(forward).collect();
        for part in (0..parts).rev() {
            let within = || (0..steps.len()).filter(|&step| part_of_step[step] == part);
            let differentiated = || within().filter(|&step| self.requires_grad[steps[step].output]);
            if part + 1 < parts && differentiated().next().is_some() {
                actions.extend(within().filter(|&step| last_part_to_read[steps[step].output] == part).map(forward));
            }
            actions.extend(differentiated().rev().map(|step| Action::Backward { step }));
        }
        actions
    }

    fn plan(&self, images: usize, parts: usize) -> Schedule {
        let steps = &self.program.steps;
        let mut actions = self.actions(parts);
        let mut liveness = Liveness::new(self, images);
        // The live range that each forward action writes.
        let mut written = Vec::new();
        for (now, action) in actions.iter().enumerate() {
            if now == steps.len() {
                liveness.turn_around(now);
            }
            match *action {
                Action::Forward { step, .. } => written.push(liveness.forward(&steps[step], now)),
                Action::Backward { step } => liveness.backward(&steps[step], now),
            }
        }

        let plan = arena::plan(&liveness.ranges.0);
        let starts = actions.iter_mut().filter_map(|action| match action {
            Action::Forward { start, .. } => Some(start),
            Action::Backward { .. } => None,
        });
        starts.zip(written).for_each(|(start, range)| *start = plan.starts[range]);
        let gradients = liveness.gradients.iter().zip(self.sizes).map(|(range, size)| Place {
            start: range.map_or(0, |range| plan.starts[range]),
            moments_len: 0,
            ..*size
        });
        let tensor_gradients = liveness.tensors.iter().filter_map(|(&name, &range)| {
            let start = plan.starts[range?];
            Some((name.into(), start..start + self.trained[name]))
        });
        let backward = actions.split_off(steps.len());
        Schedule {
            images,
            forward: actions,
            backward,
            gradients: gradients.collect(),
            tensor_gradients: tensor_gradients.collect(),
            arena_len: plan.len,
        }
    }
}

/// Finds the live ranges, action by action. `now` is the index of an action.
struct Liveness<'a> {
    planner: &'a Planner<'a>,
    images: usize,
    ranges: LiveRanges,
    /// The index of the latest live range of each map's values, of its gradient, and of each tensor's gradient.
    values: Vec<Option<usize>>,
    gradients: Vec<Option<usize>>,
    tensors: BTreeMap<&'a str, Option<usize>>,
}

impl<'a> Liveness<'a> {
    fn new(planner: &'a Planner<'a>, images: usize) -> Self {
        let none = vec![None; planner.sizes.len()];
        let ranges = LiveRanges::default();
        Self { planner, images, ranges, values: none.clone(), gradients: none, tensors: BTreeMap::new() }
    }

    fn read(&mut self, maps: &[MapId], now: usize) {
        for &map in maps {
            self.ranges.touch(&mut self.values[map], 0, now);
        }
    }

    fn touch_gradient(&mut self, map: MapId, now: usize) -> Option<usize> {
        let len = self.images * self.planner.sizes[map].values_len;
        self.planner.requires_grad[map].then(|| self.ranges.touch(&mut self.gradients[map], len, now))
    }

    /// Returns the live range of the output, which is a new one each time that the step is computed.
    fn forward(&mut self, step: &Step, now: usize) -> usize {
        self.read(&step.op.inputs(), now);
        self.values[step.output] = None;
        self.ranges.touch(&mut self.values[step.output], self.images * self.planner.sizes[step.output].len(), now)
    }

    /// Between the passes, the caller reads the outputs and writes their gradients.
    fn turn_around(&mut self, now: usize) {
        self.read(self.planner.outputs, now);
        for &map in self.planner.outputs {
            self.touch_gradient(map, now);
        }
    }

    fn backward(&mut self, step: &Step, now: usize) {
        self.read(&step.op.saved_for_backward(step.output), now);
        for map in step.op.inputs() {
            self.touch_gradient(map, now);
        }
        // An import's gradient is read after the pass.
        if let Some(range) = self.touch_gradient(step.output, now)
            && matches!(step.op, Op::Import(_))
        {
            self.ranges.extend_to_end(range);
        }
        let planner = self.planner;
        for (name, &len) in step.op.weights().iter().filter_map(|weight| planner.trained.get_key_value(weight.name()?))
        {
            let range = self.ranges.touch(self.tensors.entry(name).or_default(), len, now);
            if !planner.keeps_gradients {
                continue;
            }
            self.ranges.extend_to_end(range);
            // A sum over several passes must outlast all of the next one too.
            if self.images < planner.batch_size {
                self.ranges.0[range].steps = 0..=usize::MAX;
            }
        }
    }
}

#[derive(Default)]
struct LiveRanges(Vec<LiveRange>);

impl LiveRanges {
    /// Makes the range in `slot` last until `now`, and returns its index. If there is none, one of `len` floats starts.
    fn touch(&mut self, slot: &mut Option<usize>, len: usize, now: usize) -> usize {
        let index = *slot.get_or_insert_with(|| {
            self.0.push(LiveRange { len, steps: now..=now });
            self.0.len() - 1
        });
        let steps = &mut self.0[index].steps;
        *steps = *steps.start()..=now.max(*steps.end());
        index
    }

    fn extend_to_end(&mut self, index: usize) {
        let steps = &mut self.0[index].steps;
        *steps = *steps.start()..=usize::MAX;
    }
}
