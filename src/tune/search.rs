//! Chooses which of the teacher's times to evaluate at.
//!
//! Each candidate costs a whole fit, so the search first moves the grid as one curve (its first
//! time, its last and its bend), and spends what is left on single times.

use std::collections::HashMap;

use anyhow::Result;

struct Search<F> {
    score: F,
    scores: HashMap<Vec<usize>, f64>,
    budget: usize,
    end: usize,
}

impl<F: FnMut(&[usize]) -> Result<f64>> Search<F> {
    /// A grid's score. One that is not valid, or that the budget does not reach, never wins.
    fn score(&mut self, grid: Vec<usize>) -> Result<f64> {
        let is_valid = grid.is_sorted_by(|a, b| a < b) && grid.iter().all(|&position| position < self.end);
        if is_valid && self.scores.len() < self.budget && !self.scores.contains_key(&grid) {
            self.scores.insert(grid.clone(), (self.score)(&grid)?);
        }
        Ok(self.scores.get(&grid).copied().unwrap_or(f64::MIN))
    }

    /// Moves each coordinate by `stride` for as long as the score rises.
    fn climb(&mut self, point: &mut [f64], stride: f64, grid: impl Fn(&[f64]) -> Vec<usize>) -> Result<()> {
        let mut best = self.score(grid(point))?;
        for axis in (0..point.len()).rev() {
            for direction in [stride, -stride] {
                let start = point[axis];
                loop {
                    point[axis] += direction;
                    let score = self.score(grid(point))?;
                    if score <= best {
                        point[axis] -= direction;
                        break;
                    }
                    best = score;
                }
                if (point[axis] - start).abs() > stride / 2.0 {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// The best of at most `budget` grids of `steps` rising positions below `end`.
pub fn best_grid(
    steps: usize,
    end: usize,
    budget: usize,
    score: impl FnMut(&[usize]) -> Result<f64>,
) -> Result<Vec<usize>> {
    let curve = |point: &[f64]| {
        let [bend, first, last] = [point[0], point[1], point[2]];
        let along = (0..steps).map(|step| if steps == 1 { 0.5 } else { step as f64 / (steps - 1) as f64 });
        along
            .map(|share| (first + (last - first) * share + 4.0 * bend * share * (1.0 - share)).round() as usize)
            .collect()
    };
    // The first input needs no evaluation and the last output no noise, so both ends lie inside.
    let gap = end as f64 / (steps as f64 + 2.0);
    let tail = (5.5 / (steps * steps) as f64).clamp(0.02, 0.5);
    let mut point = [-0.35 * gap, 0.8 * gap, (1.0 - tail) * end as f64];
    if budget == 1 {
        return Ok(curve(&point));
    }
    let mut search = Search { score, scores: HashMap::new(), budget, end };
    for stride in [(gap / 3.0).max(1.5), (gap / 6.0).max(1.0)] {
        search.climb(&mut point, stride, curve)?;
    }
    let mut positions: Vec<f64> = curve(&point).into_iter().map(|position: usize| position as f64).collect();
    let rounded = |positions: &[f64]| positions.iter().map(|&position| position as usize).collect();
    for _ in 0..3 {
        search.climb(&mut positions, 1.0, rounded)?;
    }
    Ok(rounded(&positions))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_peak_within_its_budget() {
        let peak = [4, 19, 24, 41, 50];
        for (budget, largest_miss) in [(100, 0.0), (12, 60.0)] {
            let miss = |grid: &[usize]| grid.iter().zip(peak).map(|(&a, b)| a.abs_diff(b).pow(2) as f64).sum::<f64>();
            let mut calls = 0;
            let grid = best_grid(5, 64, budget, |grid| {
                calls += 1;
                Ok(-miss(grid))
            });
            assert!(miss(&grid.unwrap()) <= largest_miss && calls <= budget);
        }
    }

    #[test]
    fn its_first_guess_is_valid_for_every_step_count() {
        for steps in 1..=32 {
            let grid = best_grid(steps, 64, 1, |_| Ok(0.0)).unwrap();
            assert!(grid.len() == steps && grid.is_sorted_by(|a, b| a < b) && grid[steps - 1] < 64, "{grid:?}");
        }
    }
}
