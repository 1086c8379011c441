//! `fewstep generate`.

use std::cell::RefCell;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fewstep::picture::{self, Photo};
use fewstep::{Model, Preview, Progress, Request, ResolvedRequest, Session, Watcher};
use serde_json::json;

use crate::animation::Animation;
use crate::flags::{self, invalid, require};
use crate::generate_arguments::GenerateArguments;
use crate::output::{Destination, Format};
use crate::parameters::Parameters;
use crate::provenance::Provenance;
use crate::sheet::Sheet;
use crate::terminal::Results;

/// With no output named, a model whose images are this small shows a grid of them, enlarged.
const SMALL_SIDE: usize = 64;
const SHOWCASE_COUNT: usize = 16;
const SHOWCASE_SIDE: usize = 192;
const MOST_PIXELS: usize = 1 << 28;

/// How the images go into files.
struct FileLayout {
    destination: Destination,
    format: Format,
    images_in_a_file: usize,
    enlargement: usize,
}

pub fn run(arguments: GenerateArguments, progress: &Progress, out: Results) -> Result<()> {
    // All that can be refused without the model is refused before it is loaded.
    let mut request = arguments.request();
    request.check()?;
    let format = Format::of(arguments.output.as_deref())?;
    let destination = Destination::new(arguments.output.as_deref())?;
    require!(
        format == Format::Png || arguments.enlarge.is_none(),
        "--enlarge applies to a PNG, and --output is a .npy file"
    );
    let animation = arguments.animation.as_deref().map(Animation::new).transpose()?;

    let model = arguments.model.load(arguments.schedule.options(), progress)?;
    let shape @ [channels, height, width] = model.shape();
    if let Some(path) = &arguments.init_image {
        request.strength = arguments.strength;
        read_start(&mut request, path, arguments.mask.as_deref(), shape, progress)?;
    }
    require!(
        format == Format::Npy && animation.is_none() || picture::can_hold(channels),
        "this model's images have {channels} channels, which a PNG cannot hold; give --output a .npy file, and no --animation"
    );
    let mut usual_enlargement = 1;
    if arguments.output.is_none() && arguments.batch_count.is_none() && height.max(width) <= SMALL_SIDE {
        request.count = SHOWCASE_COUNT;
        usual_enlargement = SHOWCASE_SIDE / height.max(width);
    }
    let layout = FileLayout {
        images_in_a_file: if matches!(destination, Destination::Pattern { .. }) { 1 } else { request.count },
        enlargement: arguments.enlarge.map_or(usual_enlargement, usize::from),
        destination,
        format,
    };

    let mut session = model.session()?;
    let resolved = session.resolve(&request)?;
    session.release_encoders();
    layout.check(&resolved, request.count, animation.as_ref())?;
    let sheet = layout.sheet(&arguments, &model, &request, &mut session, &resolved)?;
    let animation = animation.map(RefCell::new);
    let start = Instant::now();
    layout.write_images(&mut session, &resolved, request.seed, sheet, animation.as_ref(), out)?;
    let summary = summary(request.count, &resolved, start.elapsed());
    if let Some(animation) = animation {
        out.path(animation.into_inner().write(&mut session, shape, layout.enlargement)?)?;
    }
    progress.note(summary);
    Ok(())
}

impl FileLayout {
    /// Refuses files that would be too large, before any image is made.
    fn check(&self, resolved: &ResolvedRequest, count: usize, animation: Option<&Animation>) -> Result<()> {
        if self.images_in_a_file > 1
            && let Err(error) = resolved.check_fits_at_once()
        {
            let reason = fewstep::describe(&error, flags::spell);
            return Err(invalid(format!("{reason}; write them one by one, with a pattern such as img_%03d.png")));
        }
        let [_, height, width] = resolved.shape();
        let enlargement = self.enlargement;
        let pixels = height * width * enlargement * enlargement;
        require!(
            enlargement == 1 || self.images_in_a_file * pixels <= MOST_PIXELS,
            "--enlarge is {enlargement}, which makes more than {MOST_PIXELS} pixels; lower it"
        );
        animation.map_or(Ok(()), |animation| animation.check(count, resolved.steps(), pixels))
    }

    /// An empty sheet. This starts the denoiser, whose precision a picture records.
    fn sheet(
        &self,
        arguments: &GenerateArguments,
        model: &Model,
        request: &Request,
        session: &mut Session,
        resolved: &ResolvedRequest,
    ) -> Result<Sheet> {
        let precision = session.precision(resolved)?;
        if self.format == Format::Npy {
            return Ok(Sheet::array(self.images_in_a_file, resolved.shape()));
        }
        let mut command = arguments.command(model, resolved, precision)?;
        command.add("batch-count", Some(self.images_in_a_file));
        command.add("enlarge", Some(self.enlargement));
        let parameters = Parameters::new(model, request, resolved, arguments.model.device.backend, precision)?;
        Ok(Sheet::grid(self.images_in_a_file, resolved.shape(), self.enlargement, Provenance { command, parameters }))
    }

    /// Makes the images, and writes each file as soon as it is full.
    fn write_images(
        &self,
        session: &mut Session,
        resolved: &ResolvedRequest,
        first_seed: u64,
        mut sheet: Sheet,
        animation: Option<&RefCell<Animation>>,
        out: Results,
    ) -> Result<()> {
        let mut record = animation.map(|animation| {
            |preview: Preview| {
                animation.borrow_mut().record(preview);
                ControlFlow::Continue(())
            }
        });
        let watcher = record.as_mut().map(|record| record as &mut Watcher);
        session.run(resolved, watcher, |number, image| {
            // A picture would hide values that are far out of range, where an array keeps them.
            if self.format == Format::Png || animation.is_some() {
                resolved.check_range(image)?;
            }
            if let Some(animation) = animation {
                animation.borrow_mut().record_finished(image);
            }
            let Some(first) = sheet.place(number, image) else { return Ok(()) };
            let seed = first_seed.wrapping_add(first as u64);
            let path = self.destination.write(first, |file| sheet.write(seed, file))?;
            let result = json!({
                "path": path.to_string_lossy(), "seed": seed, "count": self.images_in_a_file,
                "steps": resolved.steps(), "sampler": resolved.sampler().sampler,
            });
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
    let photo = Photo::open(path)?;
    let own_size = size(&photo);
    request.image = Some(photo.to_image(shape)?);
    // Only one large picture is held at a time.
    drop(photo);
    if let Some(mask_path) = mask {
        let mask = Photo::open(mask_path)?;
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
        progress.note(format!(
            "{} is {own_size}, so it is scaled and cropped to {wanted}; --width and --height change that",
            path.display()
        ));
    }
    Ok(())
}
