//! `fewstep bench`.

use anyhow::Result;
use fewstep::{BenchOptions, LayerCost, Progress, ScheduleOptions, Timing};
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::terminal::{self, Results};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep bench --precision f32 -t 2
  fewstep bench --backend cuda -b 16 --json")]
pub struct Arguments {
    /// How many evaluations to time
    #[arg(long, value_name = "N", default_value_t = BenchOptions::default().runs)]
    runs: usize,
    /// Images in each evaluation
    #[arg(short, long, value_name = "COUNT", default_value_t = BenchOptions::default().count)]
    batch_count: usize,
    /// Which of the model's networks to time, such as denoiser, decoder, encoder or text
    #[arg(long, value_name = "NAME", default_value_t = BenchOptions::default().component)]
    network: String,

    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Serialize)]
struct Report {
    model: String,
    backend: String,
    threads: usize,
    batch: usize,
    #[serde(flatten)]
    timing: Timing,
}

/// The layers of one kind and shape.
struct Row<'a> {
    costliest: &'a LayerCost,
    layers: usize,
    operations: usize,
    milliseconds: f64,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let model = arguments.model.load(ScheduleOptions::default(), progress)?;
    let options = BenchOptions { component: arguments.network, runs: arguments.runs, count: arguments.batch_count };
    let device = arguments.model.device.options();
    let report = Report {
        model: model.manifest().name.clone(),
        backend: device.backend.to_string(),
        threads: device.thread_count(),
        batch: options.count,
        timing: model.session()?.bench(&options)?,
    };
    out.print(report.text(), &report)
}

/// `layers` and the rows come costliest first.
fn rows(layers: &[LayerCost]) -> Vec<Row<'_>> {
    let mut rows: Vec<Row> = Vec::new();
    for layer in layers {
        match rows.iter_mut().find(|row| row.costliest.kind == layer.kind) {
            Some(row) => {
                row.layers += 1;
                row.operations += layer.operations;
                row.milliseconds += layer.milliseconds;
            }
            None => rows.push(Row {
                costliest: layer,
                layers: 1,
                operations: layer.operations,
                milliseconds: layer.milliseconds,
            }),
        }
    }
    rows.sort_by(|left, right| right.milliseconds.total_cmp(&left.milliseconds));
    rows
}

impl Report {
    fn text(&self) -> String {
        let Self { backend, threads, batch, .. } = self;
        let Timing { device, precision, median_ms, fastest_ms, layers, .. } = &self.timing;
        let model = terminal::plain(&self.model);
        let mut lines = vec![
            format!("{model} on {backend} ({device}), {precision}, {threads} threads, batch {batch}"),
            format!("{median_ms:.2} ms for one evaluation of one image (median; fastest {fastest_ms:.2})"),
        ];
        if !layers.is_empty() {
            lines.push(format!("\n      ms  share  GFLOP/s  layers  {:<36}costliest", "kind"));
        }
        let total: f64 = layers.iter().map(|layer| layer.milliseconds).sum();
        for Row { costliest, layers, operations, milliseconds } in rows(layers) {
            let share = 100.0 * milliseconds / total;
            let rate = operations as f64 / milliseconds / 1e6;
            let name = terminal::plain(&costliest.name);
            lines.push(format!("{milliseconds:8.3} {share:5.1}% {rate:8.0} {layers:7}  {:<36}{name}", costliest.kind));
        }
        lines.join("\n")
    }
}
