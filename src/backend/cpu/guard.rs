//! Turns panics into errors that say whose fault they are, and bounds what tract allocates.
//!
//! tract trusts its graphs: it panics on some malformed ones, and computes a constant of any size.

use std::cell::Cell;
use std::fmt;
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

/// The root of the error for a panic in our own code.
#[derive(Debug)]
pub struct Bug(String);

impl fmt::Display for Bug {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "this is a bug in fewstep ({}); please report it, with the model and the options", self.0)
    }
}

impl std::error::Error for Bug {}

/// Runs tract, whose panics are the graph's fault. They are kept from the panic hook, which would print them.
pub fn tract<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_IN_TRACT.get() {
                report(panic)
            }
        }));
    });
    match catch(Code::Tract, work) {
        // tract adds the name of the node that failed, which would make a bug read as a fault of the graph.
        Ok(result) => result.map_err(|error| error.downcast::<Bug>().map_or_else(|other| other, Into::into)),
        Err(text) => bail!("the graph is malformed ({text}); export it again"),
    }
}

/// Runs our kernels or operators, also from within tract. A panic becomes a [`Bug`]. It still reaches the panic hook,
/// which knows where it happened.
pub fn own_code<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(Code::Own, work).unwrap_or_else(|text| Err(Bug(text).into()))
}

#[derive(PartialEq)]
enum Code {
    Tract,
    Own,
}

/// The result of `work`, or the text of its panic.
fn catch<T>(code: Code, work: impl FnOnce() -> T) -> Result<T, String> {
    let outer = IS_IN_TRACT.replace(code == Code::Tract);
    let result = catch_unwind(AssertUnwindSafe(work));
    IS_IN_TRACT.set(outer);
    result.map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        // A failed `assert_eq!` has several lines, and an error has one.
        text.unwrap_or("no reason is given").split_whitespace().collect::<Vec<_>>().join(" ")
    })
}

/// Infers the model's shapes and constants, unless those are too large. The model is then only fit to be read.
pub fn analyse(model: &mut InferenceModel) -> Result<()> {
    let folded = Arc::new(AtomicUsize::new(0));
    for node in model.nodes.iter_mut().filter(|node| !node.inputs.is_empty()) {
        node.op = Box::new(Bounded { op: node.op.clone(), folded: Arc::clone(&folded) });
    }
    tract(|| model.analyse(false)).map(drop)
}

/// An operator whose outputs' shapes are checked before their values are computed.
#[derive(Clone, Debug)]
struct Bounded {
    op: Box<dyn InferenceOp>,
    folded: Arc<AtomicUsize>,
}

type Facts<'a> = TVec<&'a InferenceFact>;
/// The facts of the inputs, of the outputs and of the observed values, as tract returns them.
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
        let (_, inferred_outputs, _) = &inferred;
        let never_fused = inferred_outputs
            .iter()
            .filter(|output| output.datum_type.concretize().is_some_and(|kind| kind != DatumType::F32));
        ensure!(largest(never_fused) <= MOST_STOCK_VALUES, "it makes more than {MOST_STOCK_VALUES} values");
        let folded = largest(inferred_outputs.iter().filter(|output| !was_known && output.value.is_concrete()));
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
