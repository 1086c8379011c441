//! Refines all of a solver's weights and times together, by gradient descent through the network.
//!
//! Regression brings each state as near as it can to the teacher's. But only the image counts, and for that a state
//! may do better to keep some of its noise, or to be evaluated at another time.

mod adam;
mod preconditioner;
mod rebase;
mod refiner;
mod unrolled;

pub use refiner::Refiner;
