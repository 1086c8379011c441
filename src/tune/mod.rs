//! Fitting a solver, and reverse variances, to one model.
//!
//! `solver` leads the work. A `teacher` solves accurate trajectories, `search` chooses the times at which a `student`
//! is regressed on them, and `refine` improves the result by gradient descent. `grain` fits the final filter, and
//! `scoring` compares the solver with its rivals. `variance` is independent of all but the teacher.

mod bands;
mod grain;
mod guided_model;
mod inner_products;
mod options;
mod refine;
mod regression;
mod scoring;
mod search;
mod solver;
mod student;
mod teacher;
mod trajectory_file;
mod tuner;
mod variance;

pub use options::SolverOptions;
pub use scoring::SolverScores;
pub use tuner::Tuner;
