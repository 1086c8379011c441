//! A loaded model that turns one request after another into files.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::Result;
use fewstep::picture::Grid;
use fewstep::{Model, Preview, Progress, Request, ResolvedRequest, Session, Watcher};
use serde_json::json;

use crate::animation::Animation;
use crate::generate_arguments::GenerateArguments;
use crate::layout::FileLayout;
use crate::output::Destination;
use crate::parameters::Parameters;
use crate::provenance::Provenance;
use crate::sheet::Sheet;
use crate::terminal::Results;

pub struct Generator<'a> {
    pub arguments: &'a GenerateArguments,
    pub model: &'a Model,
    pub session: Session,
    pub layout: &'a FileLayout,
    pub progress: &'a Progress,
    pub out: Results,
}

/// A request, and its place in the run.
pub struct Job<'a> {
    pub request: &'a Request,
    /// The number of its first image among all those of the run.
    pub first_image: usize,
    /// The line of `--prompts` that it comes from.
    pub line: Option<usize>,
}

impl<'a> Generator<'a> {
    /// Refuses files that cannot be written, and returns an empty sheet for the request. This starts the denoiser,
    /// whose precision a picture records.
    pub fn sheet(&mut self, request: &Request, resolved: &ResolvedRequest) -> Result<Sheet<'a>> {
        let Self { arguments, model, layout, .. } = *self;
        layout.check(request, resolved)?;
        let count = layout.images_in_a_file(request);
        let precision = self.session.precision(resolved)?;
        let Some(encoding) = &layout.encoding else { return Ok(Sheet::array(count, resolved.shape())) };
        let mut command = arguments.command(model, request, resolved, precision)?;
        command.add("batch-count", Some(count));
        command.add("enlarge", Some(layout.enlargement));
        let parameters = Parameters::new(model, request, resolved, arguments.model.device.backend, precision)?;
        let grid = Grid::new(count, resolved.shape(), layout.enlargement);
        Sheet::picture(count, grid, encoding, Provenance { command, parameters })
    }

    /// Makes a request's images, and its animation if there is one.
    pub fn make(&mut self, job: &Job, resolved: &ResolvedRequest, animation: Option<Animation>) -> Result<()> {
        let count = job.request.count;
        if let Some(animation) = &animation {
            animation.check(count, resolved.steps(), self.layout.image_pixels(resolved))?;
        }
        let sheet = self.sheet(job.request, resolved)?;
        let animation = animation.map(RefCell::new);
        let start = Instant::now();
        self.write_images(job, resolved, sheet, animation.as_ref())?;
        let summary = summary(count, resolved, start.elapsed());
        if let Some(animation) = animation {
            let path = animation.into_inner().write(&mut self.session, resolved.shape(), self.layout)?;
            match self.layout.destination {
                Destination::StandardOutput => self.progress.note(format!("wrote {}", path.display())),
                _ => self.out.path(path)?,
            }
        }
        self.progress.note(summary);
        Ok(())
    }

    /// Makes the images, and writes each file as soon as it is full.
    fn write_images(
        &mut self,
        job: &Job,
        resolved: &ResolvedRequest,
        mut sheet: Sheet,
        animation: Option<&RefCell<Animation>>,
    ) -> Result<()> {
        let Self { layout, out, .. } = *self;
        let mut record = animation.map(|animation| {
            |preview: Preview| {
                animation.borrow_mut().record(preview);
                ControlFlow::Continue(())
            }
        });
        let watcher = record.as_mut().map(|record| record as &mut Watcher);
        self.session.run(resolved, watcher, |number, image| {
            // A picture would hide values that are far out of range, where an array keeps them.
            if layout.encoding.is_some() || animation.is_some() {
                resolved.check_range(image)?;
            }
            if let Some(animation) = animation {
                animation.borrow_mut().record_finished(image);
            }
            let Some(first) = sheet.place(number, image) else { return Ok(()) };
            let seed = job.request.seed.wrapping_add(first as u64);
            let written = layout.destination.write(job.first_image + first, |file| sheet.write(seed, file))?;
            let Some(path) = written else { return Ok(()) };
            let mut result = json!({
                "path": path.to_string_lossy(), "seed": seed, "count": layout.images_in_a_file(job.request),
                "steps": resolved.steps(), "sampler": resolved.sampler().sampler,
            });
            if let Some(line) = job.line {
                result["line"] = line.into();
            }
            out.print(path.display(), result)
        })
    }
}

fn summary(count: usize, resolved: &ResolvedRequest, time: Duration) -> String {
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let images = counted(count, "image");
    let steps = counted(resolved.steps(), "step");
    let config = resolved.sampler();
    let method = match config.spacing {
        Some(spacing) => format!("{} ({spacing} spacing)", config.sampler),
        None => "the fitted solver".into(),
    };
    let guidance = resolved.cfg_scale().map_or(String::new(), |scale| format!(" at --cfg-scale {scale}"));
    format!("made {images} in {:.2} s, with {steps} of {method}{guidance}", time.as_secs_f64())
}
