//! `fewstep generate`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};
use ndarray::{ArrayView4, Axis};
use ndarray_npy::{WriteNpyError, WriteNpyExt};

use super::output::{Destination, Format};
use super::{ModelArguments, terminal};
use crate::error::require;
use crate::pipeline::picture::{self, Grid};
use crate::pipeline::{Recipe, photo};

use crate::{Backend, Model, Progress, Request, Sampler, ScheduleOptions, Spacing, Variance};

/// With no output named, a model whose images are this small shows a grid of them, enlarged.
const SMALL_SIDE: usize = 64;
const SHOWCASE_COUNT: usize = 16;
const SHOWCASE_SIDE: usize = 192;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fewstep generate                              an enlarged grid from the default model
  fewstep generate -b 8 -s 1 -o img_%03d.png    eight files, from seeds 1 to 8
  fewstep generate -m stabilityai/sd-turbo -p \"a lighthouse at dusk\"
  fewstep generate -i cat.png --mask ears.png -o new-ears.png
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
    /// Network evaluations for each image [default: 10 with a fitted solver, otherwise 20]
    #[arg(long, value_name = "N")]
    steps: Option<usize>,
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
    /// The noise that ddpm or ddim adds, in place of the checkpoint's
    #[arg(long, value_name = "NAME")]
    variance: Option<Variance>,
    /// What to show, for a model that takes a prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// What to steer away from
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
    /// How closely to follow the prompt; up to 1 there is no guidance, at half the cost [default: the model's own]
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    cfg_scale: Option<f64>,
    /// A picture to start from; it is scaled and cropped to the model's size
    #[arg(short, long, value_name = "IMAGE")]
    init_image: Option<PathBuf>,
    /// How much of that picture to change, up to 1 [default: 0.75, or 1 with a mask]
    #[arg(long, value_name = "F", requires = "init_image", allow_negative_numbers = true)]
    strength: Option<f64>,
    /// A picture of the same size that is white where to repaint, and black where to keep
    #[arg(long, value_name = "IMAGE", requires = "init_image")]
    mask: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    schedule: ScheduleOptions,
}

pub fn run(arguments: Arguments, progress: &Progress) -> Result<()> {
    let Arguments { output, batch_count, seed, steps, sampler, spacing, eta, degree, variance, .. } = arguments;
    let mut request = Request {
        count: batch_count.unwrap_or(1),
        seed,
        steps,
        sampler,
        spacing,
        eta,
        degree,
        variance,
        prompt: arguments.prompt,
        negative_prompt: arguments.negative_prompt,
        cfg_scale: arguments.cfg_scale,
        ..Default::default()
    };
    request.choices()?;
    let (destination, format) = Destination::new(output.as_deref())?;
    let mut model = arguments.model.load(arguments.schedule, progress)?;

    let shape @ [channels, height, width] = model.shape();
    if let Some(path) = &arguments.init_image {
        request.strength = arguments.strength;
        read_start(&mut request, path, arguments.mask.as_deref(), shape, progress)?;
    }
    require!(
        format == Format::Npy || picture::color_type(channels).is_some(),
        "this model's images have {channels} channels, which a PNG cannot hold; give --output a .npy file"
    );
    let mut enlargement = 1;
    if output.is_none() && batch_count.is_none() && height.max(width) <= SMALL_SIDE {
        (request.count, enlargement) = (SHOWCASE_COUNT, SHOWCASE_SIDE / height.max(width));
    }
    let each_file = if matches!(destination, Destination::Pattern { .. }) { 1 } else { request.count };
    let recipe = model.resolve(&request, each_file > 1)?;
    let steps = recipe.plan.levels.len();
    let settings = settings(&mut model, &request, &recipe, arguments.model.device.backend)?;

    let start = Instant::now();
    let save = |first: usize, contents: &dyn Fn(&mut dyn Write) -> Result<()>| {
        terminal::print(destination.write(first, contents)?.display())
    };
    match format {
        Format::Png => {
            let mut grid = Grid::new(each_file, shape, enlargement);
            model.follow(&recipe, &request, None, |number, image| {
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
        Format::Npy if each_file == 1 => model.follow(&recipe, &request, None, |number, image| {
            save(number, &|file| write_npy(image.insert_axis(Axis(0)), file))
        })?,
        Format::Npy => {
            let images = model.gather(&recipe, &request)?;
            save(0, &|file| write_npy(images.view(), file))?;
        }
    }
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let (images, steps) = (counted(request.count, "image"), counted(steps, "step"));
    let seconds = start.elapsed().as_secs_f64();
    let method = match recipe.choices.spacing {
        Some(spacing) => format!("{} ({spacing} spacing)", recipe.choices.sampler),
        None => "the fitted solver".into(),
    };
    progress.note(&format!("made {images} in {seconds:.2} s, with {steps} of {method}"));
    Ok(())
}

/// Gives the request the picture to start from, and its mask.
fn read_start(
    request: &mut Request,
    path: &Path,
    mask: Option<&Path>,
    shape: [usize; 3],
    progress: &Progress,
) -> Result<()> {
    let picture = photo::open(path)?;
    let size = |picture: &image::DynamicImage| format!("{}x{}", picture.width(), picture.height());
    if let Some(mask_path) = mask {
        let mask = photo::open(mask_path)?;
        require!(
            size(&mask) == size(&picture),
            "--mask is {}, but --init-image is {}; make them the same size",
            size(&mask),
            size(&picture)
        );
        request.mask = Some(
            photo::to_mask(&mask, [shape[1], shape[2]])
                .with_context(|| format!("cannot use --mask {}", mask_path.display()))?,
        );
    }
    let wanted = format!("{}x{}", shape[2], shape[1]);
    if size(&picture) != wanted {
        progress.note(&format!(
            "{} is {}, so it is scaled and cropped to {wanted}; --width and --height change that",
            path.display(),
            size(&picture)
        ));
    }
    request.image = Some(photo::to_image(&picture, shape)?);
    Ok(())
}

fn write_npy(images: ArrayView4<f32>, file: &mut dyn Write) -> Result<()> {
    images.write_npy(file).map_err(|error| match error {
        WriteNpyError::Io(error) => error.into(),
        other => other.into(),
    })
}

/// All that decides the images besides the step count and the seed, as `Name: value` pairs.
fn settings(model: &mut Model, request: &Request, recipe: &Recipe, backend: Backend) -> Result<String> {
    let (choices, precision) = (recipe.choices, model.network(request.count, recipe.head())?.precision());
    let (manifest, [_, height, width]) = (model.manifest(), model.shape());
    let mut pairs = vec![format!("Sampler: {}", choices.sampler)];
    pairs.extend(choices.spacing.map(|spacing| format!("Spacing: {spacing}")));
    pairs.extend(choices.eta.map(|eta| format!("Eta: {eta}")));
    pairs.extend(choices.degree.map(|degree| format!("Degree: {degree}")));
    pairs.extend(choices.variance.map(|variance| format!("Variance: {variance}")));
    pairs.extend(recipe.cfg_scale.map(|scale| format!("CFG scale: {scale}")));
    for (name, text) in [("Prompt", &request.prompt), ("Negative prompt", &request.negative_prompt)] {
        pairs.extend(
            text.as_ref().map(|text| serde_json::to_string(text).map(|text| format!("{name}: {text}"))).transpose()?,
        );
    }
    pairs.extend(choices.strength.map(|strength| format!("Strength: {strength}")));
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
