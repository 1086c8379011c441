//! The order of a forward and a backward pass, and where everything lies meanwhile.
//!
//! Maps, their gradients and the weights' gradients share one arena. The weights' gradients grow as
//! the backward pass frees the maps, so the peak is near the larger of the two and not their sum.

use std::collections::BTreeMap;

use super::super::arena::{self, Need, Place};
use super::super::program::{MapId, Op, Program};

#[derive(Clone, Copy)]
pub enum Action {
    /// Computes a step into the place that starts here.
    Forward(usize, usize),
    Backward(usize),
}

/// What a schedule is made for.
pub struct Job<'a> {
    pub program: &'a Program,
    pub sizes: &'a [Place],
    pub outputs: &'a [MapId],
    /// Whether each map has a gradient.
    pub flows: &'a [bool],
    /// The lengths of the tensors that are trained.
    pub trained: &'a BTreeMap<String, usize>,
    /// Whether their gradients are needed after their own layer.
    pub keeps: bool,
    pub batch: usize,
}

pub struct Schedule {
    /// Images in one pass.
    pub images: usize,
    /// The forward pass, and then the backward pass with what it computes again.
    pub actions: [Vec<Action>; 2],
    pub gradients: Vec<Place>,
    /// Where each trained tensor's gradient starts.
    pub tensor_gradients: BTreeMap<String, usize>,
    pub len: usize,
}

impl Job<'_> {
    /// The fastest schedule whose maps fit in `budget` floats, or else the smallest.
    pub fn schedule(&self, budget: usize) -> Schedule {
        let no_tensors = BTreeMap::new();
        let len = |images: usize, parts: usize| Job { trained: &no_tensors, ..*self }.plan(images, parts).len;
        let most = budget / len(1, 1).max(1);
        if most > 0 {
            return self.plan(self.batch.div_ceil(self.batch.div_ceil(most)), 1);
        }
        self.plan(1, [2, 4, 8, 16, 32].into_iter().min_by_key(|&parts| len(1, parts).max(budget)).unwrap_or(1))
    }

    /// Cuts the steps into `parts` with equally much output. Of each but the last, only the maps
    /// that later parts read are kept, and the others are computed again before its backward pass.
    fn order(&self, parts: usize) -> Vec<Action> {
        let steps = &self.program.steps;
        let total: usize = steps.iter().map(|step| self.sizes[step.output].len()).sum();
        let ends = steps.iter().scan(0, |done, step| {
            *done += self.sizes[step.output].len();
            Some((*done - 1) * parts / total)
        });
        let part_of: Vec<usize> = ends.collect();
        let mut last_part = vec![0; self.sizes.len()];
        for (step, &part) in steps.iter().zip(&part_of) {
            step.op.inputs().into_iter().for_each(|map| last_part[map] = part);
        }
        self.outputs.iter().for_each(|&map| last_part[map] = parts);
        let mut actions: Vec<Action> = (0..steps.len()).map(|step| Action::Forward(step, 0)).collect();
        for part in (0..parts).rev() {
            let within = || (0..steps.len()).filter(|&step| part_of[step] == part);
            let flowing = || within().filter(|&step| self.flows[steps[step].output]);
            if part + 1 < parts && flowing().next().is_some() {
                let inner = within().filter(|&step| last_part[steps[step].output] == part);
                actions.extend(inner.map(|step| Action::Forward(step, 0)));
            }
            actions.extend(flowing().rev().map(Action::Backward));
        }
        actions
    }

    fn plan(&self, images: usize, parts: usize) -> Schedule {
        let (steps, mut actions) = (&self.program.steps, self.order(parts));
        let mut needs = Needs::default();
        let (mut values, mut gradients) = (vec![None; self.sizes.len()], vec![None; self.sizes.len()]);
        let mut tensors: BTreeMap<&str, Option<usize>> = BTreeMap::new();
        for (now, action) in actions.iter_mut().enumerate() {
            let gradient_len = |map: MapId| images * self.sizes[map].values_len;
            if now == steps.len() {
                self.outputs.iter().for_each(|&map| _ = needs.touch(&mut values[map], 0, now));
                let seeded = self.outputs.iter().filter(|&&map| self.flows[map]);
                seeded.for_each(|&map| _ = needs.touch(&mut gradients[map], gradient_len(map), now));
            }
            match action {
                Action::Forward(step, need) => {
                    let (op, output) = (&steps[*step].op, steps[*step].output);
                    op.inputs().into_iter().for_each(|map| _ = needs.touch(&mut values[map], 0, now));
                    values[output] = None;
                    *need = needs.touch(&mut values[output], images * self.sizes[output].len(), now);
                }
                Action::Backward(step) => {
                    let (op, output) = (&steps[*step].op, steps[*step].output);
                    let read = match op {
                        Op::Conv(op) => op.reading.maps(),
                        Op::Attention { inputs, .. } => inputs.iter().copied().chain([output]).collect(),
                        _ => op.inputs(),
                    };
                    read.into_iter().for_each(|map| _ = needs.touch(&mut values[map], 0, now));
                    for map in op.inputs().into_iter().chain([output]).filter(|&map| self.flows[map]) {
                        // An import's gradient is read after the pass.
                        let need = needs.touch(&mut gradients[map], gradient_len(map), now);
                        if matches!(op, Op::Import(_)) {
                            needs.keep(need, false);
                        }
                    }
                    for (name, &len) in
                        op.weights().into_iter().filter_map(|weight| self.trained.get_key_value(weight.name()?))
                    {
                        let need = needs.touch(tensors.entry(name).or_default(), len, now);
                        if self.keeps {
                            needs.keep(need, images < self.batch);
                        }
                    }
                }
            }
        }
        let (starts, len) = arena::plan(&needs.0);
        for action in &mut actions {
            if let Action::Forward(_, need) = action {
                *need = starts[*need];
            }
        }
        let place = |(need, size): (&Option<usize>, &Place)| Place {
            start: need.map_or(0, |need| starts[need]),
            moments_len: 0,
            ..*size
        };
        let backward = actions.split_off(steps.len());
        Schedule {
            images,
            actions: [actions, backward],
            gradients: gradients.iter().zip(self.sizes).map(place).collect(),
            tensor_gradients: tensors
                .into_iter()
                .filter_map(|(name, need)| Some((name.into(), starts[need?])))
                .collect(),
            len,
        }
    }
}

#[derive(Default)]
struct Needs(Vec<Need>);

impl Needs {
    /// Makes the need in `slot` last until `now`. If there is none, it starts now and has `len` floats.
    fn touch(&mut self, slot: &mut Option<usize>, len: usize, now: usize) -> usize {
        let index = *slot.get_or_insert_with(|| {
            self.0.push(Need { len, during: now..=now });
            self.0.len() - 1
        });
        let during = &mut self.0[index].during;
        *during = *during.start()..=now.max(*during.end());
        index
    }

    /// Makes a need outlast the pass, and perhaps all of the next one.
    fn keep(&mut self, index: usize, always: bool) {
        let during = &mut self.0[index].during;
        *during = if always { 0 } else { *during.start() }..=usize::MAX;
    }
}
