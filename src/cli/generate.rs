//! `fewstep generate`.

use std::io::Write;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use ndarray::{ArrayView4, Axis};
use ndarray_npy::{WriteNpyError, WriteNpyExt};

use super::output::{Destination, Format};
use super::{ModelArguments, terminal};
use crate::error::require;
use crate::pipeline::picture::{self, Grid};
use crate::{Backend, Model, Progress, Request, Sampler, ScheduleOptions, Spacing};

/// With no output named, a model whose images are this small shows a grid of them, enlarged.
const SMALL_SIDE: usize = 64;
const SHOWCASE_COUNT: usize = 16;
const SHOWCASE_SIDE: usize = 192;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep generate                              an enlarged grid from the default model
  fewstep generate -b 8 -s 1 -o img_%03d.png    eight files, from seeds 1 to 8
  fewstep generate --sampler ddim --spacing leading --steps 50 -o same-as-diffusers.npy")]
pub struct Arguments {
    /// name.png (several images make a grid), a pattern such as img_%03d.png, or name.npy
    /// [default: a new fewstep-NNNN.png]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// How many images [default: 1, or 16 from a small model when no output is named]
    #[arg(short, long, value_name = "COUNT")]
    batch_count: Option<usize>,
    /// The first image's seed; each further image adds one
    #[arg(short, long, default_value_t = Request::default().seed)]
    seed: u64,
    /// Network evaluations for each image
    #[arg(long, value_name = "N", default_value_t = Request::default().steps)]
    steps: usize,
    /// The way from noise to image
    #[arg(long, value_name = "NAME", default_value_t)]
    sampler: Sampler,
    /// How the steps are spread over the noise levels [default: the sampler's own]
    #[arg(long, value_name = "NAME")]
    spacing: Option<Spacing>,
    /// The noise that ddim (default 0) or sde (default 1) adds
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    eta: Option<f64>,
    /// The polynomial's degree in deis, deis-rho-ab and ipndm, from 0 to 3 [default: 3]
    #[arg(long, value_name = "N")]
    degree: Option<usize>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(arguments: Arguments, progress: &Progress) -> Result<()> {
    let Arguments { output, batch_count, seed, steps, sampler, spacing, eta, degree, .. } = arguments;
    let mut request = Request { count: batch_count.unwrap_or(1), seed, steps, sampler, spacing, eta, degree };
    let method = request.method()?;
    let (destination, format) = Destination::new(output.as_deref())?;
    let mut model = arguments.model.load(arguments.schedule, progress)?;

    let shape @ [channels, height, width] = model.shape();
    require!(
        format == Format::Npy || picture::color_type(channels).is_some(),
        "this model's images have {channels} channels, which a PNG cannot hold; give --output a .npy file"
    );
    let mut enlargement = 1;
    if output.is_none() && batch_count.is_none() && height.max(width) <= SMALL_SIDE {
        (request.count, enlargement) = (SHOWCASE_COUNT, SHOWCASE_SIDE / height.max(width));
    }
    let each_file = if matches!(destination, Destination::Pattern { .. }) { 1 } else { request.count };
    model.check(&request, each_file > 1)?;
    let settings = settings(&mut model, &request, arguments.model.device.backend)?;

    let start = Instant::now();
    let save = |first: usize, contents: &dyn Fn(&mut dyn Write) -> Result<()>| {
        terminal::print(destination.write(first, contents)?.display())
    };
    match format {
        Format::Png => {
            let mut grid = Grid::new(each_file, shape, enlargement);
            model.generate_each(&request, |number, image| {
                grid.place(number % each_file, image);
                if (number + 1) % each_file != 0 {
                    return Ok(());
                }
                let first = number + 1 - each_file;
                let parameters = format!(
                    "Steps: {steps}, Seed: {}, Batch size: {each_file}, {settings}",
                    seed.wrapping_add(first as u64)
                );
                save(first, &|file| grid.write_png(file, &parameters))
            })?;
        }
        Format::Npy if each_file == 1 => model.generate_each(&request, |number, image| {
            save(number, &|file| write_npy(image.insert_axis(Axis(0)), file))
        })?,
        Format::Npy => {
            let images = model.generate(&request)?;
            save(0, &|file| write_npy(images.view(), file))?;
        }
    }
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (images, steps) = (counted(request.count, "image"), counted(steps, "step"));
    let seconds = start.elapsed().as_secs_f64();
    progress.note(&format!(
        "made {images} in {seconds:.2} s, with {steps} of {} ({} spacing)",
        method.sampler, method.spacing
    ));
    Ok(())
}

fn write_npy(images: ArrayView4<f32>, file: &mut dyn Write) -> Result<()> {
    images.write_npy(file).map_err(|error| match error {
        WriteNpyError::Io(error) => error.into(),
        other => other.into(),
    })
}

/// All that decides the images besides the step count and the seed, as `Name: value` pairs.
fn settings(model: &mut Model, request: &Request, backend: Backend) -> Result<String> {
    let (method, precision) = (request.method()?, model.network(request.count)?.precision());
    let (manifest, [_, height, width]) = (model.manifest(), model.shape());
    let mut pairs = vec![format!("Sampler: {}", method.sampler), format!("Spacing: {}", method.spacing)];
    pairs.extend(method.eta.map(|eta| format!("Eta: {eta}")));
    pairs.extend(method.degree.map(|degree| format!("Degree: {degree}")));
    pairs.push(format!(
        "Size: {width}x{height}, Model: {}, Model hash: {}",
        quoted(&manifest.name)?,
        &manifest.weights_hash[..16]
    ));
    if *model.schedule().config() != manifest.schedule {
        pairs.push(format!("Schedule: {}", quoted(&serde_json::to_string(model.schedule().config())?)?));
    }
    pairs.push(format!("Backend: {backend}, Precision: {precision}, Version: fewstep {}", env!("CARGO_PKG_VERSION")));
    Ok(pairs.join(", "))
}

/// A value that could be taken for more pairs is a JSON string.
fn quoted(text: &str) -> Result<String> {
    let is_plain = !text.contains(|letter: char| ",:\"".contains(letter) || letter.is_control());
    Ok(if is_plain { text.into() } else { serde_json::to_string(text)? })
}
