//! Every kernel against its reference, on random shapes, on every instruction set of this CPU.

mod attention;
mod buffer;
mod conv;
mod pool;
mod prologue;
mod reference;
mod support;
