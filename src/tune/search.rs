//! Chooses the grid: the teacher's positions at which a solver evaluates.
//!
//! Each candidate costs a whole fit. So the search first moves the whole grid as a parabola with three parameters,
//! and spends what is left of its budget on single positions.

use std::collections::HashMap;

use anyhow::Result;

/// Passes of coordinate ascent over the single positions.
const POSITION_PASSES: usize = 3;

/// A grid as a curve of the position over the step's number.
#[derive(Clone, Copy)]
struct Parabola {
    /// How far the middle lies from the straight line between the ends.
    bend: f64,
    first: f64,
    last: f64,
}

impl Parabola {
    /// [`Search::climb`] starts from the last coordinate.
    fn to_point(self) -> [f64; 3] {
        [self.bend, self.first, self.last]
    }

    fn from_point(&[bend, first, last]: &[f64; 3]) -> Self {
        Self { bend, first, last }
    }

    fn grid(self, steps: usize) -> Vec<usize> {
        let Self { bend, first, last } = self;
        let position = |step: usize| {
            let share = if steps == 1 { 0.5 } else { step as f64 / (steps - 1) as f64 };
            (first + (last - first) * share + 4.0 * bend * share * (1.0 - share)).round() as usize
        };
        (0..steps).map(position).collect()
    }
}

struct Search<F> {
    objective: F,
    /// Of every grid that has been tried.
    scores: HashMap<Vec<usize>, f64>,
    /// The most grids to try.
    budget: usize,
    /// Every position lies below this.
    end: usize,
}

impl<F: FnMut(&[usize]) -> Result<f64>> Search<F> {
    /// A grid that is not valid, or that the budget does not reach, gets the lowest score.
    fn score(&mut self, grid: Vec<usize>) -> Result<f64> {
        if let Some(&score) = self.scores.get(&grid) {
            return Ok(score);
        }
        let is_valid = grid.is_sorted_by(|a, b| a < b) && grid.iter().all(|&position| position < self.end);
        if !is_valid || self.scores.len() >= self.budget {
            return Ok(f64::MIN);
        }
        let score = (self.objective)(&grid)?;
        self.scores.insert(grid, score);
        Ok(score)
    }

    /// One pass of coordinate ascent: each coordinate moves by `stride` for as long as the score rises.
    fn climb<P: AsMut<[f64]>>(&mut self, point: &mut P, stride: f64, grid: impl Fn(&P) -> Vec<usize>) -> Result<()> {
        let mut best = self.score(grid(point))?;
        for axis in (0..point.as_mut().len()).rev() {
            for shift in [stride, -stride] {
                let mut has_moved = false;
                loop {
                    point.as_mut()[axis] += shift;
                    let score = self.score(grid(point))?;
                    if score <= best {
                        point.as_mut()[axis] -= shift;
                        break;
                    }
                    best = score;
                    has_moved = true;
                }
                if has_moved {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// The best by `objective` of at most `budget` grids, each of `steps` rising positions below `end`.
pub fn best_grid(
    steps: usize,
    end: usize,
    budget: usize,
    objective: impl FnMut(&[usize]) -> Result<f64>,
) -> Result<Vec<usize>> {
    // An evaluation of pure noise, or of an almost clean image, tells little. So the guess keeps away from both ends.
    let gap = end as f64 / (steps as f64 + 2.0);
    let tail_share = (5.5 / (steps * steps) as f64).clamp(0.02, 0.5);
    let guess = Parabola { bend: -0.35 * gap, first: 0.8 * gap, last: (1.0 - tail_share) * end as f64 };
    if budget == 1 {
        return Ok(guess.grid(steps));
    }
    let mut search = Search { objective, scores: HashMap::new(), budget, end };

    let mut point = guess.to_point();
    let parabola_grid = |point: &[f64; 3]| Parabola::from_point(point).grid(steps);
    for stride in [(gap / 3.0).max(1.5), (gap / 6.0).max(1.0)] {
        search.climb(&mut point, stride, parabola_grid)?;
    }

    let mut positions: Vec<f64> = parabola_grid(&point).into_iter().map(|position| position as f64).collect();
    let free_grid = |positions: &Vec<f64>| positions.iter().map(|&position| position as usize).collect();
    for _ in 0..POSITION_PASSES {
        search.climb(&mut positions, 1.0, free_grid)?;
    }
    Ok(free_grid(&positions))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_peak_within_its_budget() {
        let peak = [4, 19, 24, 41, 50];
        let squared_distance =
            |grid: &[usize]| grid.iter().zip(peak).map(|(&a, b)| a.abs_diff(b).pow(2) as f64).sum::<f64>();
        for (budget, tolerance) in [(100, 0.0), (12, 60.0)] {
            let mut calls = 0;
            let grid = best_grid(5, 64, budget, |grid| {
                calls += 1;
                Ok(-squared_distance(grid))
            });
            assert!(squared_distance(&grid.unwrap()) <= tolerance);
            assert!(calls <= budget);
        }
    }

    #[test]
    fn its_first_guess_is_valid_for_every_step_count() {
        for steps in 1..=32 {
            let grid = best_grid(steps, 64, 1, |_| Ok(0.0)).unwrap();
            assert_eq!(grid.len(), steps);
            assert!(grid.is_sorted_by(|a, b| a < b), "{grid:?}");
            assert!(grid[steps - 1] < 64, "{grid:?}");
        }
    }
}
