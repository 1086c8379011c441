//! The buffers of a plan's terms. A buffer is reused as soon as the last step that reads its term is done.

use std::collections::HashMap;

use super::plan::Plan;
use super::sum::{Sum, Term};

pub struct Slots {
    /// Only the terms that something reads have a slot.
    slot_of: HashMap<Term, usize>,
    buffers: Vec<Vec<f32>>,
}

/// The terms that can first be made for state `n`, and then the state itself.
/// This is also the order of the random draws, so a change to it changes every seed's image.
pub fn terms_made_for(n: usize) -> impl Iterator<Item = Term> {
    let initial = (n == 0).then_some([Term::InitLatent, Term::MeanImage, Term::Start]);
    let from_evaluation = n
        .checked_sub(1)
        .map(|previous| [Term::Noise(previous), Term::Clean(previous), Term::Clipped(previous), Term::Fresh(previous)]);
    initial.into_iter().flatten().chain(from_evaluation.into_iter().flatten()).chain([Term::State(n)])
}

impl Slots {
    pub fn new(plan: &Plan, buffer_len: usize) -> Self {
        let last_readers = last_readers(plan);
        let mut slot_of = HashMap::new();
        let mut busy_until: Vec<usize> = Vec::new();
        for n in 0..plan.states().len() {
            for term in terms_made_for(n) {
                let Some(&last_reader) = last_readers.get(&term) else { continue };
                let slot = busy_until.iter().position(|&until| until < n).unwrap_or(busy_until.len());
                if slot == busy_until.len() {
                    busy_until.push(last_reader);
                } else {
                    busy_until[slot] = last_reader;
                }
                slot_of.insert(term, slot);
            }
        }
        Self { slot_of, buffers: vec![vec![0.0; buffer_len]; busy_until.len()] }
    }

    pub fn is_read(&self, term: Term) -> bool {
        self.slot_of.contains_key(&term)
    }

    pub fn get(&self, term: Term) -> &[f32] {
        &self.buffers[self.slot_of[&term]]
    }

    /// Moves a term's buffer out, so that it can be written while the others are read.
    pub fn take(&mut self, term: Term) -> Vec<f32> {
        std::mem::take(&mut self.buffers[self.slot_of[&term]])
    }

    pub fn put_back(&mut self, term: Term, buffer: Vec<f32>) {
        self.buffers[self.slot_of[&term]] = buffer;
    }
}

/// For each term that is read, the number of the last state that needs it.
fn last_readers(plan: &Plan) -> HashMap<Term, usize> {
    let mut last_readers = HashMap::new();
    for (n, sums) in plan.states().iter().enumerate() {
        last_readers.extend(sums.iter().flat_map(Sum::terms).map(|term| (term, n)));
        // ε and x̂₀ are computed from the state, even if no sum names it.
        last_readers.insert(Term::State(n), n + 1);
    }
    last_readers
}
