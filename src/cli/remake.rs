//! `fewstep info PICTURE`: the command that makes a picture again, and whether it still would.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use fewstep::picture::Photo;
use fewstep::{Model, Progress, Sampler, cache};

use crate::flags;
use crate::generate_arguments::GenerateArguments;
use crate::provenance::{self, Argument, Command};

/// `fewstep generate` by itself.
#[derive(Parser)]
struct Generate {
    #[command(flatten)]
    arguments: GenerateArguments,
}

/// The words of the command. What is missing, or has changed, is told to `progress`.
pub fn command(picture: &Path, progress: &Progress) -> Result<Vec<String>> {
    let failure = || {
        format!(
            "cannot read a command from {}; name a PNG, JPEG or WebP that `fewstep generate` wrote, or a model with --model",
            picture.display()
        )
    };
    let mut stored = Command::read(picture).with_context(failure)?;
    let model_options = stored.model_options();
    let mut is_model_found = true;
    for Argument { option, value, key, .. } in &mut stored.options {
        let Some(key) = key else { continue };
        let is_model = model_options.contains(&option.as_str());
        let Some(path) = cache::recall_path(key) else {
            progress.note(format!("this machine does not know where {value} is; give --{option} its path"));
            is_model_found &= !is_model;
            continue;
        };
        if !is_model && provenance::key(option, Path::new(&path), None).ok().as_ref() != Some(key) {
            progress.note(changed(&path));
        }
        *value = path;
    }
    let options = stored.options.iter().map(Argument::word);
    let words: Vec<String> = ["fewstep".to_owned(), "generate".into()].into_iter().chain(options).collect();
    let arguments = parse(&stored, &words).with_context(failure)?;
    if stored.version.is_none() {
        for change in changes_since_0_3(&arguments) {
            progress
                .note(format!("the picture is from fewstep 0.3.0, which {change}, so this command may make another"));
        }
    }
    if is_model_found && let Err(error) = check_model(&stored, &arguments, progress) {
        progress.note(format!("the command would now fail: {}", fewstep::describe(&error, flags::spell)));
    }
    Ok(words)
}

/// What 0.3.0 got wrong in such a command, and no option brings back.
fn changes_since_0_3(arguments: &GenerateArguments) -> Vec<&'static str> {
    let mut changes = Vec::new();
    if arguments.variance.is_some() {
        changes.push("clipped with --variance even where the checkpoint does not");
    }
    let start = arguments.init_image.as_ref().and_then(|path| Photo::open(path).ok());
    if start.is_some_and(|start| start.needs_conversion()) {
        changes.push("ignored the start picture's colour profile");
    }
    // A local model's key shows whether it is read otherwise now, but a hub id has none.
    if arguments.prompt.is_some() && fewstep::inspect(&arguments.model.model).is_ok_and(|model| model.is_on_hub) {
        changes.push("misread the scheduler or the added tokens of some checkpoints");
    }
    changes
}

fn changed(subject: &str) -> String {
    format!("{subject} has changed since the picture was made, so this command makes another picture")
}

fn parse(stored: &Command, words: &[String]) -> Result<GenerateArguments> {
    // A stranger's picture must not choose what is written, or have a file read as prompts.
    let is_harmless = |Argument { option, .. }: &Argument| {
        option.chars().all(|letter| letter.is_ascii_lowercase() || letter == '-')
            && !["output", "animation", "prompts"].contains(&option.as_str())
    };
    ensure!(stored.options.iter().all(is_harmless), "it names an option that fewstep does not record");
    // The subcommand takes the place of the program's name.
    let parsed = Generate::try_parse_from(&words[1..]).map_err(|error| anyhow::anyhow!("{}", error.kind()))?;
    Ok(parsed.arguments)
}

/// Opens the model as the command would, unless that takes a download.
fn check_model(stored: &Command, arguments: &GenerateArguments, progress: &Progress) -> Result<()> {
    let options = arguments.load_options(&Progress::default());
    if !Model::is_at_hand(&arguments.model.model, &options) {
        return Ok(());
    }
    let model = Model::load(&arguments.model.model, options)?;
    let model_options = stored.model_options();
    let parts = || stored.options.iter().filter(|argument| model_options.contains(&argument.option.as_str()));
    let subject = parts().map(|argument| argument.value.as_str()).collect::<Vec<_>>().join(" or ");
    let has_other_key = |Argument { option, value, key, .. }: &Argument| {
        key.is_some() && provenance::key(option, Path::new(value), Some(model.manifest())).ok() != *key
    };
    if stored.version.as_deref() == Some(provenance::VERSION) {
        if stored.bundle_key != Some(model.key()?) {
            progress.note(changed(&subject));
            return Ok(());
        }
    } else if parts().any(has_other_key) {
        progress.note(format!(
            "{subject} has changed since the picture was made, or this release reads its settings otherwise, so this command may make another picture"
        ));
    }
    if arguments.sampler == Sampler::Fitted
        && let Some(steps) = arguments.steps
        && stored.solver_key.is_some()
    {
        // A solver belongs to the adapters too.
        let adapted = arguments.model.options(arguments.schedule.options(), &Progress::default());
        if Model::is_at_hand(&arguments.model.model, &adapted)
            && Model::load(&arguments.model.model, adapted)?.solver_key(steps, arguments.cfg_scale)?
                != stored.solver_key
        {
            progress.note(changed(&format!("the fitted solver for {steps} steps")));
        }
    }
    Ok(())
}
