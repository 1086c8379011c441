//! `fewstep generate`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde_json::json;

use super::animation::Animation;
use super::output::{Destination, Format};
use super::parameters::Parameters;
use super::provenance::{self, Command, MODEL_OPTIONS, Provenance};
use super::sheet::Sheet;
use super::{ModelArguments, Results};
use crate::error::require;
use crate::pipeline::photo::{Decoding, Photo};
use crate::pipeline::{Hooks, Pipeline, Preview, Recipe, picture};
use crate::{Precision, Progress, Request, Sampler, ScheduleOptions, Spacing, Variance};

/// With no output named, a model whose images are this small shows a grid of them, enlarged.
const SMALL_SIDE: usize = 64;
const SHOWCASE_COUNT: usize = 16;
const SHOWCASE_SIDE: usize = 192;
const MOST_PIXELS: usize = 1 << 28;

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
    /// Network evaluations for each image [default: your tuned solver's, the model's own, 10 with a shipped solver, or 20]
    #[arg(long, value_name = "N")]
    pub(super) steps: Option<usize>,
    /// The way from noise to image
    #[arg(long, value_name = "NAME", default_value_t)]
    pub(super) sampler: Sampler,
    /// How the steps are spread over the noise levels [default: the sampler's own]
    #[arg(long, value_name = "NAME")]
    spacing: Option<Spacing>,
    /// The noise that ddim and tcd (default 0), or euler-a and sde (default 1), add
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    eta: Option<f64>,
    /// The polynomial's degree in deis, deis-rho-ab and ipndm, from 0 to 3 [default: 3]
    #[arg(long, value_name = "N")]
    degree: Option<usize>,
    /// The noise that ddpm or ddim adds, in place of the checkpoint's
    #[arg(long, value_name = "NAME")]
    pub(super) variance: Option<Variance>,
    /// What to show, for a model that takes a prompt
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(super) prompt: Option<String>,
    /// What to steer away from
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    negative_prompt: Option<String>,
    /// How closely to follow the prompt; up to 1 there is no guidance, at half the cost [default: the model's own]
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    pub(super) cfg_scale: Option<f64>,
    /// A picture to start from; it is scaled and cropped to the model's size
    #[arg(short, long, value_name = "IMAGE")]
    pub(super) init_image: Option<PathBuf>,
    /// How much of that picture to change, up to 1 [default: 0.75, or 1 with a mask]
    #[arg(long, value_name = "F", requires = "init_image", allow_negative_numbers = true)]
    strength: Option<f64>,
    /// A picture of the same size that is white where to repaint, and black where to keep
    #[arg(long, value_name = "IMAGE", requires = "init_image")]
    mask: Option<PathBuf>,
    /// Show each pixel of a PNG as a square of this side [default: 1, or more for the grid of 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=192))]
    enlarge: Option<u8>,
    /// Also save the denoising as an animation: name.gif
    #[arg(long, value_name = "FILE")]
    animation: Option<PathBuf>,
    #[command(flatten)]
    pub(super) model: ModelArguments,
    #[command(flatten)]
    pub(super) schedule: ScheduleOptions,
}

impl Arguments {
    fn request(&self) -> Request {
        let &Self { seed, steps, sampler, spacing, eta, degree, variance, cfg_scale, .. } = self;
        let (count, prompt, negative_prompt) =
            (self.batch_count.unwrap_or(1), self.prompt.clone(), self.negative_prompt.clone());
        Request {
            count,
            seed,
            steps,
            sampler,
            spacing,
            eta,
            degree,
            variance,
            prompt,
            negative_prompt,
            cfg_scale,
            ..Default::default()
        }
    }

    /// The options, with every choice made, that do not differ from one file to the next.
    fn command(&self, model: &Pipeline, request: &Request, recipe: &Recipe, precision: Precision) -> Result<Command> {
        let mut command = Command {
            options: Vec::new(),
            version: Some(provenance::VERSION.into()),
            bundle_key: Some(model.bundle().key()?),
            solver_key: recipe.solver_key.clone(),
        };
        let ModelArguments { lora, vae, device, .. } = &self.model;
        let choices = recipe.choices;
        let schedule = &self.schedule;
        let [_, height, width] = model.shape();
        for (option, path) in MODEL_OPTIONS.into_iter().zip([Some(&self.model.model), vae.as_ref(), lora.as_ref()]) {
            command.add_path(option, path.map(PathBuf::as_path), Some(model.manifest()))?;
        }
        for (option, path) in
            [("init-image", &self.init_image), ("mask", &self.mask), ("scheduler-config", &schedule.scheduler_config)]
        {
            command.add_path(option, path.as_deref(), None)?;
        }
        macro_rules! add {
            ($($option:literal: $value:expr),*) => { $(command.add($option, $value);)* };
        }
        add!("prompt": request.prompt.as_ref(), "negative-prompt": request.negative_prompt.as_ref(), "cfg-scale": recipe.cfg_scale);
        add!("sampler": Some(choices.sampler), "steps": choices.steps, "spacing": choices.spacing, "eta": choices.eta);
        add!("degree": choices.degree, "variance": choices.variance, "strength": choices.strength);
        add!("width": Some(width), "height": Some(height), "beta-schedule": schedule.beta_schedule, "beta-start": schedule.beta_start);
        add!("beta-end": schedule.beta_end, "train-timesteps": schedule.train_timesteps, "prediction": schedule.prediction);
        add!("backend": Some(device.backend), "precision": Some(precision), "instructions": device.instructions);
        Ok(command)
    }
}

pub fn run(arguments: Arguments, progress: &Progress, out: Results) -> Result<()> {
    let mut request = arguments.request();
    request.choices()?;
    let (destination, format) = Destination::new(arguments.output.as_deref())?;
    require!(
        format == Format::Png || arguments.enlarge.is_none(),
        "--enlarge applies to a PNG, and --output is a .npy file"
    );
    let mut animation = arguments.animation.as_deref().map(Animation::new).transpose()?;

    let mut model = arguments.model.load(arguments.schedule.clone(), progress)?;
    let shape @ [channels, height, width] = model.shape();
    if let Some(path) = &arguments.init_image {
        request.strength = arguments.strength;
        read_start(&mut request, path, arguments.mask.as_deref(), shape, progress)?;
    }
    require!(
        format == Format::Npy && animation.is_none() || picture::color_type(channels).is_some(),
        "this model's images have {channels} channels, which a PNG cannot hold; give --output a .npy file, and no --animation"
    );
    let mut enlargement = arguments.enlarge.map_or(1, usize::from);
    if arguments.output.is_none() && arguments.batch_count.is_none() && height.max(width) <= SMALL_SIDE {
        request.count = SHOWCASE_COUNT;
        enlargement = arguments.enlarge.map_or(SHOWCASE_SIDE / height.max(width), usize::from);
    }
    let each_file = if matches!(destination, Destination::Pattern { .. }) { 1 } else { request.count };
    let recipe = model.resolve(&request, each_file > 1)?;
    let (steps, pixels) = (recipe.plan.levels.len(), height * width * enlargement * enlargement);
    require!(
        enlargement == 1 || each_file * pixels <= MOST_PIXELS,
        "--enlarge is {enlargement}, which makes more than {MOST_PIXELS} pixels; lower it"
    );
    animation.iter().try_for_each(|animation| animation.check(request.count, steps, pixels))?;

    let precision = model.network(request.count, recipe.head())?.precision();
    let mut sheet = match format {
        Format::Npy => Sheet::array(each_file, shape),
        Format::Png => {
            let mut command = arguments.command(&model, &request, &recipe, precision)?;
            [("batch-count", each_file), ("enlarge", enlargement)]
                .into_iter()
                .for_each(|(option, value)| command.add(option, Some(value)));
            let parameters = Parameters::new(&model, &request, &recipe, precision)?;
            Sheet::grid(each_file, shape, enlargement, Provenance { command, parameters })
        }
    };
    let (start, is_animated, mut finished) = (Instant::now(), animation.is_some(), Vec::new());
    let mut watcher = |preview: Preview| {
        animation.iter_mut().for_each(|animation| animation.record(&preview));
        ControlFlow::Continue(())
    };
    let hooks = Hooks { watcher: if is_animated { Some(&mut watcher) } else { None }, stand_in: None };
    let range = model.range_check().filter(|_| format == Format::Png || is_animated);
    model.follow(&recipe, &request, hooks, |number, image| {
        range.iter().try_for_each(|range| range.check(image))?;
        finished.extend(is_animated.then(|| image.to_owned()));
        let Some(first) = sheet.place(number, image) else { return Ok(()) };
        let seed = request.seed.wrapping_add(first as u64);
        let path = destination.write(first, |file| sheet.write(seed, file))?;
        let sampler = recipe.choices.sampler;
        out.print(path.display(), json!({"path": path.to_string_lossy(), "seed": seed, "count": each_file, "steps": steps, "sampler": sampler}))
    })?;
    let summary = summary(request.count, &recipe, start.elapsed());
    if let Some(animation) = animation {
        out.path(animation.write(&mut model, &finished, enlargement)?)?;
    }
    progress.note(&summary);
    Ok(())
}

fn summary(count: usize, recipe: &Recipe, time: Duration) -> String {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let method = match recipe.choices.spacing {
        Some(spacing) => format!("{} ({spacing} spacing)", recipe.choices.sampler),
        None => "the fitted solver".into(),
    };
    let (images, steps) = (counted(count, "image"), counted(recipe.plan.levels.len(), "step"));
    let guidance = recipe.cfg_scale.map_or(String::new(), |scale| format!(" at --cfg-scale {scale}"));
    format!("made {images} in {:.2} s, with {steps} of {method}{guidance}", time.as_secs_f64())
}

/// Gives the request the picture to start from, and its mask.
fn read_start(
    request: &mut Request,
    path: &Path,
    mask: Option<&Path>,
    shape: [usize; 3],
    progress: &Progress,
) -> Result<()> {
    let [_, height, width] = shape;
    let size = |photo: &Photo| photo.size().map(|side| side.to_string()).join("x");
    let photo = Photo::open(path, Decoding::AsSeen)?;
    let own_size = size(&photo);
    request.image = Some(photo.to_image(shape)?);
    // Only one large picture is held at a time.
    drop(photo);
    if let Some(mask_path) = mask {
        let mask = Photo::open(mask_path, Decoding::AsSeen)?;
        require!(
            size(&mask) == own_size,
            "--mask is {}, but --init-image is {own_size}; make them the same size",
            size(&mask)
        );
        let repainted = mask.to_mask([height, width]);
        request.mask = Some(repainted.with_context(|| format!("cannot use --mask {}", mask_path.display()))?);
    }
    let wanted = format!("{width}x{height}");
    if own_size != wanted {
        progress.note(&format!(
            "{} is {own_size}, so it is scaled and cropped to {wanted}; --width and --height change that",
            path.display()
        ));
    }
    Ok(())
}
