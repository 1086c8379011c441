//! `fewstep bench`.

use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use super::{ModelArguments, Results, terminal};
use crate::backend::LayerCost;
use crate::bundle::Role;
use crate::sampler::Generator;
use crate::{Progress, ScheduleOptions};

const WARM_UP_RUNS: u32 = 2;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep bench --precision f32 -t 2
  fewstep bench --backend cuda -b 16 --json")]
pub struct Arguments {
    /// How many evaluations to time
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    runs: u32,
    /// Images in each evaluation
    #[arg(short, long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
    batch_count: u32,
    /// Which of the model's networks to time
    #[arg(long, value_name = "NAME", default_value_t = Role::Denoiser)]
    network: Role,

    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Serialize)]
struct Report {
    model: String,
    backend: String,
    device: String,
    precision: String,
    threads: usize,
    batch: usize,
    /// Times are for one image.
    median_ms: f64,
    fastest_ms: f64,
    /// Costliest first.
    layers: Vec<LayerCost>,
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let mut model = arguments.model.load(ScheduleOptions::default(), progress)?;
    let (name, last, batch) =
        (model.manifest().name.clone(), model.schedule().len() - 1, arguments.batch_count as usize);
    let signature = model.manifest().signature_of(arguments.network, model.sample_shape());
    let (input_len, output_len) = (signature.input_len(0), signature.output_len(0));
    let context = vec![0.5; if signature.inputs.len() > 2 { signature.input_len(2) } else { 0 }];
    let (inputs, network) = (signature.inputs.len(), model.networks().get(arguments.network, signature, batch)?);
    let (mut samples, mut predictions, chunk) =
        (vec![0.0; batch * input_len], vec![0.0; batch * output_len], network.batch_size());
    if arguments.network != Role::Text {
        Generator::new(0).fill(&mut samples);
    }

    let mut times = Vec::new();
    for run in 0..WARM_UP_RUNS + arguments.runs {
        if run == WARM_UP_RUNS {
            times.clear();
            network.take_costs();
        }
        // The timestep changes as it does in sampling, so that its embedding is timed too.
        let timestep = last as f32 * (1 + run % 3) as f32 / 4.0;
        let start = Instant::now();
        samples
            .chunks(chunk * input_len)
            .zip(predictions.chunks_mut(chunk * output_len))
            .try_for_each(|(samples, out)| network.run(&[samples, &[timestep], &context][..inputs], &mut [out]))?;
        times.push(1e3 * start.elapsed().as_secs_f64() / batch as f64);
    }
    times.sort_by(f64::total_cmp);
    let mut layers = network.take_costs();
    layers.sort_by(|left, right| right.milliseconds.total_cmp(&left.milliseconds));

    let report = Report {
        model: name,
        backend: arguments.model.device.backend.to_string(),
        device: network.device(),
        precision: network.precision().to_string(),
        threads: arguments.model.device.thread_count(),
        batch,
        median_ms: times[times.len() / 2],
        fastest_ms: times[0],
        layers,
    };
    out.print(report.text(), &report)
}

impl Report {
    fn text(&self) -> String {
        let Self { backend, device, precision, threads, batch, median_ms, fastest_ms, .. } = self;
        let mut lines = vec![
            format!(
                "{} on {backend} ({device}), {precision}, {threads} threads, batch {batch}",
                terminal::plain(&self.model)
            ),
            format!("{median_ms:.2} ms for one evaluation of one image (median; fastest {fastest_ms:.2})"),
        ];
        // Layers of one kind and shape make one row.
        let mut rows: Vec<(LayerCost, usize)> = Vec::new();
        for layer in &self.layers {
            match rows.iter_mut().find(|(row, _)| row.kind == layer.kind) {
                Some((row, count)) => {
                    row.milliseconds += layer.milliseconds;
                    row.operations += layer.operations;
                    *count += 1;
                }
                None => rows.push((layer.clone(), 1)),
            }
        }
        rows.sort_by(|left, right| right.0.milliseconds.total_cmp(&left.0.milliseconds));
        let total: f64 = rows.iter().map(|(row, _)| row.milliseconds).sum();
        lines
            .extend((!rows.is_empty()).then(|| format!("\n      ms  share  GFLOP/s  layers  {:<36}costliest", "kind")));
        lines.extend(rows.iter().map(|(LayerCost { name, kind, operations, milliseconds }, count)| {
            let (share, rate) = (100.0 * milliseconds / total, *operations as f64 / milliseconds / 1e6);
            format!("{milliseconds:8.3} {share:5.1}% {rate:8.0} {count:7}  {kind:<36}{}", terminal::plain(name))
        }));
        lines.join("\n")
    }
}
