//! `fewstep generate`.

use anyhow::{Context, Result, ensure};
use fewstep::picture::Photo;
use fewstep::{KnownModel, Model, NotFinite, Progress, Request, ResolvedRequest};
use serde_json::json;

use crate::animation::Animation;
use crate::generate_arguments::GenerateArguments;
use crate::generator::{Generator, Job};
use crate::layout::FileLayout;
use crate::prompts::{Line, Prompts};
use crate::terminal::{self, Results};
use crate::values::Seed;
use crate::{flags, input_pictures};

pub fn run(arguments: GenerateArguments, progress: &Progress, out: Results) -> Result<()> {
    // All that can be refused without the model is refused before it is loaded.
    let mut request = arguments.request()?;
    request.check()?;
    let mut layout = FileLayout::new(&arguments, out.json)?;
    let animation = arguments.animation.as_deref().map(Animation::new).transpose()?;
    let prompts = arguments.prompts.as_deref().map(Prompts::open).transpose()?;

    let known_defaults = KnownModel::find(&arguments.model.model).and_then(|model| model.defaults.as_ref());
    if let Some(defaults) = known_defaults.filter(|_| arguments.init_image.is_some()) {
        defaults.check_takes_image()?;
    }
    let has_control_image = arguments.conditioning.control_image.is_some();
    flags::require!(has_control_image || arguments.model.control_net.is_none(), "--control-net needs --control-image");
    refuse_missing_files(&arguments)?;

    let model = Model::load(&arguments.model.model, arguments.load_options(progress))?;
    let shape = input_pictures::read(&arguments, &model, &mut request, progress)?;
    layout.fit(&arguments, &mut request, shape)?;
    if arguments.seed == Seed::Random {
        progress.note(format!("the random seed is {}", request.seed));
    }

    let session = model.session()?;
    let mut generator = Generator { arguments: &arguments, model: &model, session, layout: &layout, progress, out };
    if let Some(prompts) = prompts {
        return run_each_prompt(&mut generator, request, prompts);
    }
    let resolved = generator.session.resolve(&request)?;
    generator.session.release_encoders();
    generator.make(&Job { request: &request, first_image: 0, line: None }, &resolved, animation)
}

/// A mistyped name must not cost a model's download. Opening a file that is not there gives the usual message.
fn refuse_missing_files(arguments: &GenerateArguments) -> Result<()> {
    let pictures = [&arguments.init_image, &arguments.mask, &arguments.conditioning.control_image];
    for path in pictures.into_iter().flatten().filter(|path| !path.exists()) {
        Photo::open(path)?;
    }
    for adapter in arguments.model.lora.iter().filter(|adapter| !adapter.path.exists()) {
        adapter.key().with_context(|| format!("cannot apply --lora {}", adapter.path.display()))?;
    }
    Ok(())
}

/// The images are numbered through the whole run, and image `n` has the seed `n` after the first. A bad line keeps its
/// numbers, so that correcting it changes no other line's images.
fn run_each_prompt(generator: &mut Generator, mut request: Request, prompts: Prompts) -> Result<()> {
    // Trying the options at once refuses wrong ones, so that a later refusal is a line's own fault. It also starts the
    // networks while a pipe is still silent. The prompt calls each embedding, so that none is said to be unused.
    let embeddings = &generator.arguments.model.embedding;
    let names = embeddings.iter().filter_map(|path| path.file_stem()?.to_str());
    let trial = Request {
        prompt: Some(names.map(|name| format!("{name} ")).collect()),
        // Their names may have brackets.
        plain_prompt: request.plain_prompt || !embeddings.is_empty(),
        ..request.clone()
    };
    let resolved = generator.session.resolve(&trial)?;
    generator.sheet(&trial, &resolved)?;

    let first_seed = request.seed;
    let mut total = 0;
    let mut failed = 0;
    for line in prompts.lines {
        let line = line?;
        let first_image = total * request.count;
        total += 1;
        request.seed = first_seed.wrapping_add(first_image as u64);
        let place = format!("line {} of {}", line.number, prompts.name);
        let fault = match resolve_line(generator, &mut request, &line) {
            Err(error) => error,
            Ok(resolved) => {
                let job = Job { request: &request, first_image, line: Some(line.number) };
                match generator.make(&job, &resolved, None) {
                    Ok(()) => continue,
                    Err(error) if is_fault_of_prompt(&error) => error,
                    // A full disk, say, would fail every later line too.
                    Err(error) => return Err(error.context(format!("stopped at {place}"))),
                }
            }
        };
        failed += 1;
        report_bad_line(line.number, &fault.context(format!("skipped {place}")), generator.out)?;
    }
    ensure!(failed == 0, "skipped {failed} of the {total} prompts of {}", prompts.name);
    Ok(())
}

fn resolve_line(generator: &mut Generator, request: &mut Request, line: &Line) -> Result<ResolvedRequest> {
    request.prompt = Some(line.prompt()?.into());
    generator.session.resolve(request)
}

fn is_fault_of_prompt(error: &anyhow::Error) -> bool {
    error.is::<NotFinite>() || error.is::<fewstep::InvalidRequest>()
}

/// A program that waits for each line's answer gets one for a bad line too, if it has asked for JSON.
fn report_bad_line(number: usize, error: &anyhow::Error, out: Results) -> Result<()> {
    terminal::report(error);
    if !out.json {
        return Ok(());
    }
    let reason = fewstep::describe(error, flags::spell);
    out.print(&reason, json!({"line": number, "error": reason}))
}
