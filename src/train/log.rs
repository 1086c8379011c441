//! The losses of a run, as a table and as a plot.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use plotters::prelude::*;

use crate::bundle::files;

/// The training loss is plotted as this many means.
const PLOTTED_POINTS: usize = 200;

pub struct Log {
    folder: PathBuf,
    /// Steps and their losses, for the training pictures and the held-out ones.
    pub series: [Vec<(usize, f64)>; 2],
}

impl Log {
    /// What the log in `folder` holds up to `step`. Later rows are of steps that will be taken again.
    pub fn open(folder: &Path, step: usize) -> Self {
        let mut series: [Vec<_>; 2] = Default::default();
        for line in std::fs::read_to_string(folder.join("loss.csv")).unwrap_or_default().lines() {
            let mut fields = line.split(',');
            let Some(row) = fields.next().and_then(|field| field.parse().ok()).filter(|&row| row <= step) else {
                continue;
            };
            series
                .iter_mut()
                .zip(fields)
                .for_each(|(series, field)| series.extend(field.parse().ok().map(|loss| (row, loss))));
        }
        Self { folder: folder.into(), series }
    }

    pub fn write(&self) -> Result<()> {
        let mut rows = std::collections::BTreeMap::<usize, [String; 2]>::new();
        for (column, series) in self.series.iter().enumerate() {
            series.iter().for_each(|(step, loss)| rows.entry(*step).or_default()[column] = format!("{loss:.6e}"));
        }
        let mut table = String::from("step,loss,held_out_loss\n");
        rows.iter().try_for_each(|(step, [loss, held_out])| writeln!(table, "{step},{loss},{held_out}"))?;
        for (name, text) in [("loss.csv", table), ("loss.svg", self.plot()?)] {
            files::write_whole(&self.folder.join(name), |file| Ok(file.write_all(text.as_bytes())?))?;
        }
        Ok(())
    }

    fn plot(&self) -> Result<String> {
        let mean = |run: &[(usize, f64)]| {
            (run[run.len() / 2].0, run.iter().map(|(_, loss)| loss).sum::<f64>() / run.len() as f64)
        };
        let lines = self.series.each_ref().map(|series| {
            let means = series.chunks(series.len().div_ceil(PLOTTED_POINTS).max(1)).map(mean);
            means.filter(|(_, loss)| loss.is_normal()).collect::<Vec<_>>()
        });
        let points = || lines.iter().flatten();
        let (low, high) = points().fold((1e9f64, 1e-9f64), |(low, high), &(_, loss)| (low.min(loss), high.max(loss)));
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, (720, 400)).into_drawing_area();
            area.fill(&WHITE)?;
            let axes = (
                0..points().map(|&(step, _)| step).max().unwrap_or(0) + 1,
                (0.9 * low.min(high)..1.1 * high).log_scale(),
            );
            let mut chart = ChartBuilder::on(&area)
                .margin(16)
                .x_label_area_size(40)
                .y_label_area_size(64)
                .build_cartesian_2d(axes.0, axes.1)?;
            chart.configure_mesh().light_line_style(TRANSPARENT).x_desc("step").y_desc("loss").draw()?;
            for (line, (label, colour)) in lines.iter().zip([("training", BLUE), ("held out", RED)]) {
                let series = chart.draw_series(LineSeries::new(line.iter().copied(), colour))?;
                series.label(label).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour));
            }
            chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?;
        }
        Ok(svg)
    }
}
