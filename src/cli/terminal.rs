//! Progress bars, notes and results.

use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use fewstep::{Event, Progress, Stage};

use crate::flags;

struct ShownBar {
    stage: Stage,
    bar: ProgressBar,
}

/// Shows one bar at a time on standard error, if that is a terminal.
pub fn progress() -> Progress {
    let shown: Mutex<Option<ShownBar>> = Mutex::new(None);
    let progress = Progress::new(move |event| {
        let mut shown = shown.lock().unwrap_or_else(PoisonError::into_inner);
        match event {
            Event::Advanced { done, total, .. } if done >= total => *shown = None,
            Event::Advanced { stage, done, total } => {
                shown.take_if(|current| current.stage != stage);
                shown.get_or_insert_with(|| ShownBar { stage, bar: bar(stage, done, total) }).bar.set_position(done);
            }
            Event::Loss(loss) => shown.iter().for_each(|current| current.bar.set_message(format!("{loss:.4}"))),
            Event::Note(text) => {
                // A note that cannot be shown is no reason to stop.
                let say = || _ = writeln!(std::io::stderr(), "{}", plain(text));
                shown.as_ref().map_or_else(say, |current| current.bar.suspend(say));
            }
            _ => {}
        }
    });
    progress.with_spelling(flags::spell)
}

fn bar(stage: Stage, done: u64, total: u64) -> ProgressBar {
    const BYTES: &str = "{decimal_bytes}/{decimal_total_bytes}";
    const EVALUATIONS: &str = "{pos}/{len} evaluations";
    let (label, amount) = match stage {
        Stage::Download => ("downloading the model", BYTES),
        Stage::Export => ("exporting to ONNX", "{pos}/{len} tensors"),
        Stage::Pack => ("packing the weights", BYTES),
        Stage::Sample => ("sampling", EVALUATIONS),
        Stage::Solve => ("solving trajectories", EVALUATIONS),
        Stage::Fit => ("fitting", EVALUATIONS),
        Stage::Refine => ("refining", "{pos}/{len} rounds"),
        Stage::Read => ("reading pictures", "{pos}/{len}"),
        Stage::Train => ("training", "{pos}/{len} steps, loss {msg}"),
        _ => ("working", "{pos}/{len}"),
    };
    let bar = ProgressBar::new(total).with_position(done).with_finish(ProgressFinish::AndClear);
    // A resumed run has not done its earlier steps in no time.
    bar.reset_eta();
    // Where no bar is drawn, the slow stages still show in a log.
    if bar.is_hidden() && stage != Stage::Sample {
        let _ = writeln!(std::io::stderr(), "{label}");
    }
    let style = ProgressStyle::with_template(&format!("{label} {{wide_bar}} {amount}, {{eta}} left"));
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Where results go: to standard output, as text or as one line of JSON each.
#[derive(Clone, Copy)]
pub struct Results {
    pub json: bool,
}

impl Results {
    /// A reader that has had enough, such as `head`, is no failure.
    pub fn print(self, text: impl std::fmt::Display, value: impl serde::Serialize) -> Result<()> {
        let line = if self.json { serde_json::to_string(&value)? } else { text.to_string() };
        match writeln!(std::io::stdout(), "{line}") {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result.context("cannot write to standard output"),
        }
    }

    /// A file or folder that was written.
    pub fn path(self, path: &Path) -> Result<()> {
        self.print(path.display(), serde_json::json!({"path": path.to_string_lossy()}))
    }
}

/// Shows an error on standard error, even with `--quiet`.
pub fn report(error: &anyhow::Error) {
    // There is nowhere left to report a failure to write this.
    let _ = writeln!(std::io::stderr(), "error: {}", plain(&fewstep::describe(error, flags::spell)));
}

/// Text from a file, made safe to show: a control character would be a command to the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { char::REPLACEMENT_CHARACTER } else { letter }).collect()
}
