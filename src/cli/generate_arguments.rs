//! The options of `fewstep generate`, and the form in which a picture records them.

use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PathBufValueParser, TypedValueParser};
use fewstep::{
    DEFAULT_MODEL, DEFAULT_PROMPT_MODEL, LoadOptions, Model, Precision, Progress, Request, ResolvedRequest, Sampler,
    Spacing, Variance,
};

use crate::arguments::{ConditioningArguments, ModelArguments, ScheduleArguments};
use crate::flags::one_of;
use crate::provenance::{self, Command};
use crate::values::{PaletteColours, Seed};

#[derive(clap::Args)]
#[command(mut_arg("model", |model| {
    let is_given = clap::builder::ArgPredicate::IsPresent;
    let help = format!("{} [default: {DEFAULT_MODEL}, or for a prompt {DEFAULT_PROMPT_MODEL}]", model.get_help().cloned().unwrap_or_default());
    let defaults = ["prompt", "prompts"].map(|option| (option, is_given.clone(), DEFAULT_PROMPT_MODEL));
    model.default_value_ifs(defaults).hide_default_value(true).help(help)
}))]
#[command(after_help = "Examples:
  fewstep generate                              an enlarged grid from the default model
  fewstep generate -b 8 -s 1 -o img_%03d.png    eight files, from seeds 1 to 8
  fewstep generate -p \"a lighthouse at dusk\"
  fewstep generate -m model.safetensors -p \"(red:1.2) fox <lora:ink:0.7>\" --lora-dir loras -W 800 -H 480
  fewstep generate -i cat.png --mask ears.png -o new-ears.png
  fewstep generate -m stabilityai/sd-turbo --prompts prompts.txt -s -1 -o out/%03d.jpg
  fewstep generate --palette inks.png --dither -o frame.bmp
  fewstep generate --sampler ddim --spacing leading --steps 50 -o same-as-diffusers.npy")]
pub struct GenerateArguments {
    /// name.png, .jpg, .webp or .bmp (several images make a grid), a pattern such as img_%03d.png, name.npy, or - for
    /// a PNG on standard output [default: a new fewstep-NNNN.png]
    #[arg(short, long, value_name = "OUT")]
    pub output: Option<PathBuf>,
    /// How many images [default: 1, or 16 from a small model when no output is named]
    #[arg(short, long, value_name = "COUNT")]
    pub batch_count: Option<usize>,
    /// The first image's seed, or -1 for a random one; each further image adds one
    #[arg(short, long, default_value_t = Seed::Fixed(Request::default().seed), allow_negative_numbers = true)]
    pub seed: Seed,
    /// Network evaluations for each image [default: your tuned solver's, the model's own, 10 with a shipped solver, or 20]
    #[arg(long, value_name = "N")]
    pub steps: Option<usize>,
    /// The way from noise to image
    #[arg(long, value_name = "NAME", alias = "sampling-method", default_value_t, value_parser = one_of::<Sampler>())]
    pub sampler: Sampler,
    /// How the steps are spread over the noise levels [default: the sampler's own]
    #[arg(long, value_name = "NAME", value_parser = one_of::<Spacing>())]
    pub spacing: Option<Spacing>,
    /// The noise that ddim and tcd (default 0), or euler-a and sde (default 1), add
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    pub eta: Option<f64>,
    /// The polynomial's degree in deis, deis-rho-ab and ipndm, from 0 to 3 [default: 3]
    #[arg(long, value_name = "N")]
    pub degree: Option<usize>,
    /// The noise that ddpm or ddim adds, in place of the checkpoint's
    #[arg(long, value_name = "NAME", value_parser = one_of::<Variance>())]
    pub variance: Option<Variance>,
    /// What to show, of any length; (word:1.2), [word], BREAK and <lora:name:0.7> are understood
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A file with one prompt on each line, or - to answer each line of standard input as it arrives
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "animation"])]
    pub prompts: Option<PathBuf>,
    /// What to steer away from
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    pub negative_prompt: Option<String>,
    /// How closely to follow the prompt; up to 1 there is no guidance, at half the cost [default: the model's own]
    #[arg(long, value_name = "F", allow_negative_numbers = true)]
    pub cfg_scale: Option<f64>,
    /// A picture to start from; a latent model keeps its aspect ratio, and any other crops it to its own size
    #[arg(short, long, value_name = "IMAGE", alias = "init-img")]
    pub init_image: Option<PathBuf>,
    /// How much of that picture to change, up to 1 [default: 0.75, or 1 with a mask]
    #[arg(long, value_name = "F", requires = "init_image", allow_negative_numbers = true)]
    pub strength: Option<f64>,
    /// The part of that picture to repaint: white on black, painted on a clear layer, or erased from a copy
    #[arg(long, value_name = "IMAGE", requires = "init_image")]
    pub mask: Option<PathBuf>,
    /// Reduce the picture to this many colours, from 2 to 256, or to the colours of a picture
    #[arg(long, value_name = "COUNT|IMAGE", value_parser = PathBufValueParser::new().map(PaletteColours::parse))]
    pub palette: Option<PaletteColours>,
    /// Mix the palette's colours to stand for those between them
    #[arg(long)]
    pub dither: bool,
    /// Show each pixel of a picture as a square of this side [default: 1, or more for the grid of 16]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=192))]
    pub enlarge: Option<u8>,
    /// Also save the denoising as an animation: name.gif
    #[arg(long, value_name = "FILE")]
    pub animation: Option<PathBuf>,
    #[command(flatten)]
    pub conditioning: ConditioningArguments,
    /// The folder that a prompt's <lora:name:0.7> looks in
    #[arg(long, value_name = "DIR", alias = "lora-model-dir", conflicts_with = "plain_prompt")]
    pub lora_dir: Option<PathBuf>,
    #[command(flatten)]
    pub model: ModelArguments,
    #[command(flatten)]
    pub schedule: ScheduleArguments,
}

impl GenerateArguments {
    /// Without the picture to start from, which is fitted to the model once that is loaded.
    pub fn request(&self) -> Result<Request> {
        Ok(Request {
            count: self.batch_count.unwrap_or(1),
            seed: self.seed.choose()?,
            steps: self.steps,
            sampler: self.sampler,
            spacing: self.spacing,
            eta: self.eta,
            degree: self.degree,
            variance: self.variance,
            prompt: self.prompt.clone(),
            negative_prompt: self.negative_prompt.clone(),
            cfg_scale: self.cfg_scale,
            adapters: self.model.lora.clone(),
            ..self.conditioning.request()
        })
    }

    /// The adapters go with the request, as those that its prompt names do. So a picture can record them all alike.
    pub fn load_options(&self, progress: &Progress) -> LoadOptions {
        let options = self.model.options(self.schedule.options(), progress);
        LoadOptions { adapters: Vec::new(), lora_dir: self.lora_dir.clone(), ..options }
    }

    /// The options, with every choice made, that do not differ from one file to the next.
    pub fn command(
        &self,
        model: &Model,
        request: &Request,
        resolved: &ResolvedRequest,
        precision: Precision,
    ) -> Result<Command> {
        let mut command = Command {
            options: Vec::new(),
            version: Some(provenance::VERSION.into()),
            bundle_key: Some(model.key()?),
            solver_key: resolved.solver_key().map(String::from),
        };
        let manifest = Some(model.manifest());
        command.add_path("model", Some(&self.model.model), manifest)?;
        command.add_path("vae", self.model.vae.as_deref(), manifest)?;
        command.add_path("control-net", self.model.control_net.as_deref(), manifest)?;
        for adapter in resolved.adapters() {
            command.add_adapter(adapter)?;
        }
        for embedding in &self.model.embedding {
            command.add_path("embedding", Some(embedding), None)?;
        }
        command.add_path("control-image", self.conditioning.control_image.as_deref(), None)?;
        command.add_path("init-image", self.init_image.as_deref(), None)?;
        command.add_path("mask", self.mask.as_deref(), None)?;
        command.add_path("scheduler-config", self.schedule.scheduler_config.as_deref(), None)?;
        match &self.palette {
            Some(PaletteColours::Count(count)) => command.add("palette", Some(count)),
            Some(PaletteColours::Picture(path)) => command.add_path("palette", Some(path), None)?,
            None => {}
        }
        command.add_flag("dither", self.dither);

        let sampler = resolved.sampler();
        let [_, height, width] = resolved.shape();
        command.add("prompt", resolved.prompt());
        command.add("negative-prompt", self.negative_prompt.as_ref());
        command.add_flag("plain-prompt", request.plain_prompt);
        command.add("clip-skip", request.clip_skip);
        command.add("control-strength", request.control_strength);
        command.add("cfg-scale", resolved.cfg_scale());
        command.add("sampler", Some(sampler.sampler));
        command.add("steps", sampler.steps);
        command.add("spacing", sampler.spacing);
        command.add("eta", sampler.eta);
        command.add("degree", sampler.degree);
        command.add("variance", sampler.variance);
        command.add("strength", sampler.strength);
        command.add("width", Some(width));
        command.add("height", Some(height));
        command.add("beta-schedule", self.schedule.beta_schedule);
        command.add("beta-start", self.schedule.beta_start);
        command.add("beta-end", self.schedule.beta_end);
        command.add("train-timesteps", self.schedule.train_timesteps);
        command.add("prediction", self.schedule.prediction);
        command.add("backend", Some(self.model.device.backend));
        command.add("precision", Some(precision));
        command.add("instructions", self.model.device.instructions);
        Ok(command)
    }
}
