//! tract trusts its graphs: it panics on some malformed ones, and computes a constant of any size.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail, ensure};
use tract_onnx::tract_core::optim::CONST_FOLD_MEM_BUDGET;
use tract_onnx::tract_hir::internal::*;

/// The most values in a tensor that tract allocates, which it does without a check.
pub const MOST_STOCK_VALUES: usize = 1 << 28;
/// The most values in all the constants that a graph computes.
const MOST_FOLDED_VALUES: usize = 1 << 26;

thread_local! {
    static IS_IN_TRACT: Cell<bool> = const { Cell::new(false) };
}

/// Turns a panic into an error, and keeps it from the panic hook, which would print it.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_IN_TRACT.get() {
                report(panic)
            }
        }));
    });
    let before = IS_IN_TRACT.replace(true);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_IN_TRACT.set(before);
    result.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        bail!("the graph is malformed ({}); export it again", text.unwrap_or("no reason is given"))
    })
}

/// Runs our own code from within tract. A panic there is a fault of the program, and is reported.
pub fn unguarded(work: impl FnOnce()) {
    let before = IS_IN_TRACT.replace(false);
    work();
    IS_IN_TRACT.set(before);
}

/// Infers the model's shapes and constants, unless those are too large. The model is then only fit to be read.
pub fn analyse(model: &mut InferenceModel) -> Result<()> {
    let folded = Arc::new(AtomicUsize::new(0));
    for node in model.nodes.iter_mut().filter(|node| !node.inputs.is_empty()) {
        node.op = Box::new(Bounded { op: node.op.clone(), folded: Arc::clone(&folded) });
    }
    guarded(|| model.analyse(false)).map(drop)
}

/// An operator whose outputs' shapes are checked before their values are computed.
#[derive(Clone, Debug)]
struct Bounded {
    op: Box<dyn InferenceOp>,
    folded: Arc<AtomicUsize>,
}

type Facts<'a> = TVec<&'a InferenceFact>;
type Inferred = (TVec<InferenceFact>, TVec<InferenceFact>, TVec<InferenceFact>);

/// The most values in one of these facts, of those whose shapes are known.
fn largest<'a>(facts: impl Iterator<Item = &'a InferenceFact>) -> usize {
    let shapes = facts.filter_map(|fact| fact.shape.as_concrete_finite().ok().flatten());
    shapes.map(|shape| shape.iter().fold(1usize, |len, &size| len.saturating_mul(size))).max().unwrap_or(0)
}

impl InferenceOp for Bounded {
    fn infer(&mut self, inputs: Facts, outputs: Facts, observed: Facts) -> Result<Inferred> {
        let was_known = outputs.iter().all(|output| output.value.is_concrete());
        let is_constant = inputs.iter().all(|input| input.value.is_concrete());
        let shapes = is_constant.then(|| self.op.infer_facts(inputs.clone(), outputs.clone(), observed.clone()));
        // tract would compute a large constant only to drop it.
        let inferred = match shapes.transpose()? {
            Some(shapes) if largest(shapes.1.iter()) > CONST_FOLD_MEM_BUDGET as usize => shapes,
            _ => self.op.infer(inputs, outputs, observed)?,
        };
        // A large tensor of floats may yet turn out to be fused.
        let never_fused = inferred
            .1
            .iter()
            .filter(|output| output.datum_type.concretize().is_some_and(|kind| kind != DatumType::F32));
        ensure!(largest(never_fused) <= MOST_STOCK_VALUES, "it makes more than {MOST_STOCK_VALUES} values");
        let folded = largest(inferred.1.iter().filter(|output| !was_known && output.value.is_concrete()));
        ensure!(
            self.folded.fetch_add(folded, Ordering::Relaxed) <= MOST_FOLDED_VALUES,
            "the graph's constants have more than {MOST_FOLDED_VALUES} values"
        );
        Ok(inferred)
    }

    fn infer_facts(&mut self, inputs: Facts, outputs: Facts, observed: Facts) -> Result<Inferred> {
        self.op.infer_facts(inputs, outputs, observed)
    }

    fn observe_outlets(&self, model: &InferenceModel, node: &InferenceNode) -> Result<Vec<OutletId>> {
        self.op.observe_outlets(model, node)
    }

    fn nboutputs(&self) -> Result<usize> {
        self.op.nboutputs()
    }

    as_op!();
}

impl Op for Bounded {
    fn name(&self) -> StaticName {
        self.op.name()
    }

    not_a_typed_op!();
}

impl EvalOp for Bounded {
    fn eval_out_of_plan(&self, inputs: TVec<TValue>) -> Result<Option<TVec<TValue>>> {
        self.op.eval_out_of_plan(inputs)
    }
}

impl PartialEq for Bounded {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Bounded {}
