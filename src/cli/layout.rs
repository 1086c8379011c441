//! How the images of `generate` go into files: their format, their number in each, and their enlargement.

use std::path::Path;

use anyhow::Result;
use fewstep::picture::{self, Encoding, Format, Palette};
use fewstep::{Request, ResolvedRequest};

use crate::flags::{self, STANDARD_STREAM, invalid, require};
use crate::generate_arguments::GenerateArguments;
use crate::output::Destination;

/// With no output named, a model whose images are this small shows a grid of them, enlarged.
const SMALL_SIDE: usize = 64;
const SHOWCASE_COUNT: usize = 16;
const SHOWCASE_SIDE: usize = 192;
const MOST_PIXELS: usize = 1 << 28;

pub struct FileLayout {
    pub destination: Destination,
    /// `None` for a `.npy` file, which is no picture.
    pub encoding: Option<Encoding>,
    pub enlargement: usize,
}

impl FileLayout {
    /// Refuses the options that do not go together, whatever the model.
    pub fn new(arguments: &GenerateArguments, prints_json: bool) -> Result<Self> {
        let encoding = encoding(arguments)?;
        let mut destination = Destination::new(arguments.output.as_deref())?;
        require!(
            !(prints_json && matches!(destination, Destination::StandardOutput)),
            "--json and --output - both need standard output; leave --json out, or name a file"
        );
        if arguments.prompts.is_some() {
            match &mut destination {
                Destination::Unnamed => {}
                Destination::Pattern(pattern) => pattern.continue_after_existing()?,
                Destination::One(_) | Destination::StandardOutput => {
                    return Err(invalid(
                        "--prompts needs a file for each prompt, but --output names one; give it a pattern such as img_%03d.png, or leave it out".into(),
                    ));
                }
            }
        }
        Ok(Self { destination, encoding, enlargement: arguments.enlarge.map_or(1, usize::from) })
    }

    /// Refuses a model whose images no picture can hold. A small model's are shown off, if the user has left that open.
    pub fn fit(&mut self, arguments: &GenerateArguments, request: &mut Request, shape: [usize; 3]) -> Result<()> {
        let [channels, height, width] = shape;
        require!(
            self.encoding.is_none() && arguments.animation.is_none() || picture::can_hold(channels),
            "this model's images have {channels} channels, which a PNG cannot hold; give --output a .npy file, and no --animation"
        );
        let is_left_open = arguments.output.is_none() && arguments.batch_count.is_none() && arguments.prompts.is_none();
        if is_left_open && height.max(width) <= SMALL_SIDE {
            request.count = SHOWCASE_COUNT;
            self.enlargement = arguments.enlarge.map_or(SHOWCASE_SIDE / height.max(width), usize::from);
        }
        Ok(())
    }

    pub fn images_in_a_file(&self, request: &Request) -> usize {
        if matches!(self.destination, Destination::Pattern(_)) { 1 } else { request.count }
    }

    pub fn palette(&self) -> Option<&Palette> {
        self.encoding.as_ref()?.palette.as_ref()
    }

    /// The pixels of one image, once it is enlarged.
    pub fn image_pixels(&self, resolved: &ResolvedRequest) -> usize {
        let [_, height, width] = resolved.shape();
        height * width * self.enlargement * self.enlargement
    }

    /// Refuses files that would be too large, before any image is made.
    pub fn check(&self, request: &Request, resolved: &ResolvedRequest) -> Result<()> {
        let count = self.images_in_a_file(request);
        if count > 1
            && let Err(error) = resolved.check_fits_at_once()
        {
            let reason = fewstep::describe(&error, flags::spell);
            return Err(invalid(format!("{reason}; write them one by one, with a pattern such as img_%03d.png")));
        }
        let enlargement = self.enlargement;
        require!(
            enlargement == 1 || count * self.image_pixels(resolved) <= MOST_PIXELS,
            "--enlarge is {enlargement}, which makes more than {MOST_PIXELS} pixels; lower it"
        );
        Ok(())
    }
}

fn encoding(arguments: &GenerateArguments) -> Result<Option<Encoding>> {
    require!(
        !arguments.dither || arguments.palette.is_some(),
        "--dither needs colours to mix; give --palette their number, or a picture of them"
    );
    let format = match arguments.output.as_deref().filter(|&path| path != STANDARD_STREAM) {
        None => Format::Png,
        Some(path) if is_array(path) => {
            require!(arguments.enlarge.is_none(), "--enlarge applies to a picture, and --output is a .npy file");
            require!(arguments.palette.is_none(), "--palette applies to a picture, and --output is a .npy file");
            return Ok(None);
        }
        Some(path) => Format::of(path).ok_or_else(|| {
            let path = path.display();
            invalid(format!("--output is {path}, but must end in .png, .jpg, .jpeg, .webp, .bmp or .npy, or be -"))
        })?,
    };
    let palette = arguments.palette.as_ref().map(|colours| colours.open()).transpose()?;
    let encoding = Encoding { format, palette: palette.map(|palette| palette.with_dithering(arguments.dither)) };
    encoding.check()?;
    Ok(Some(encoding))
}

fn is_array(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}
