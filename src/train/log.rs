//! The losses of a run, as a table and as a plot.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use plotters::prelude::*;

use crate::files;

const TABLE: &str = "loss.csv";
const PLOT: &str = "loss.svg";
/// A series is plotted as at most this many means.
const PLOTTED_POINTS: usize = 200;

#[derive(Clone, Copy)]
pub struct Point {
    pub step: usize,
    pub loss: f64,
}

pub struct Log {
    folder: PathBuf,
    pub training: Vec<Point>,
    pub held_out: Vec<Point>,
}

/// A row of the table, in which either cell may be empty.
#[derive(Default)]
struct Row {
    training: String,
    held_out: String,
}

impl Log {
    /// What the log in `folder` holds up to `last_step`. Later rows are of steps that will be taken again.
    pub fn open(folder: &Path, last_step: usize) -> Self {
        let mut log = Self { folder: folder.into(), training: Vec::new(), held_out: Vec::new() };
        for line in std::fs::read_to_string(folder.join(TABLE)).unwrap_or_default().lines() {
            let mut cells = line.split(',');
            let Some(step) = cells.next().and_then(|cell| cell.parse().ok()).filter(|&step| step <= last_step) else {
                continue;
            };
            let mut next_point = || Some(Point { step, loss: cells.next()?.parse().ok()? });
            log.training.extend(next_point());
            log.held_out.extend(next_point());
        }
        log
    }

    pub fn write(&self) -> Result<()> {
        files::write_bytes(&self.folder.join(TABLE), self.table()?)?;
        files::write_bytes(&self.folder.join(PLOT), self.plot()?)
    }

    fn table(&self) -> Result<String> {
        let mut rows = BTreeMap::<usize, Row>::new();
        for Point { step, loss } in &self.training {
            rows.entry(*step).or_default().training = format!("{loss:.6e}");
        }
        for Point { step, loss } in &self.held_out {
            rows.entry(*step).or_default().held_out = format!("{loss:.6e}");
        }
        let mut table = String::from("step,loss,held_out_loss\n");
        for (step, Row { training, held_out }) in rows {
            writeln!(table, "{step},{training},{held_out}")?;
        }
        Ok(table)
    }

    fn plot(&self) -> Result<String> {
        let training = smoothed(&self.training);
        let held_out = smoothed(&self.held_out);
        let points = || training.iter().chain(&held_out);
        let highest = points().map(|point| point.loss).fold(1e-9, f64::max);
        let lowest = points().map(|point| point.loss).fold(highest, f64::min);
        let last_step = points().map(|point| point.step).max().unwrap_or(0);
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (720, 400)).into_drawing_area();
            area.fill(&WHITE)?;
            let mut chart = ChartBuilder::on(&area)
                .margin(16)
                .x_label_area_size(40)
                .y_label_area_size(64)
                .build_cartesian_2d(0..last_step + 1, (0.9 * lowest..1.1 * highest).log_scale())?;
            chart.configure_mesh().light_line_style(TRANSPARENT).x_desc("step").y_desc("loss").draw()?;
            for (line, label, colour) in [(&training, "training", BLUE), (&held_out, "held out", RED)] {
                let series =
                    chart.draw_series(LineSeries::new(line.iter().map(|point| (point.step, point.loss)), colour))?;
                series.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour));
            }
            chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?;
        }
        Ok(svg)
    }
}

/// Means of neighbouring points, less those that a logarithmic axis has no place for.
fn smoothed(series: &[Point]) -> Vec<Point> {
    let mean = |run: &[Point]| Point {
        step: run[run.len() / 2].step,
        loss: run.iter().map(|point| point.loss).sum::<f64>() / run.len() as f64,
    };
    let runs = series.chunks(series.len().div_ceil(PLOTTED_POINTS).max(1));
    runs.map(mean).filter(|point| point.loss.is_normal()).collect()
}
