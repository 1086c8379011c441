//! The pictures that go into a request, and the size that they give it.

use std::path::Path;

use anyhow::Result;
use fewstep::picture::{ImageSize, Mask, MaskKind, Photo, Sizing};
use fewstep::{Model, Progress, Request};

use crate::generate_arguments::GenerateArguments;

/// Gives the request its pictures, and returns the shape of its images. That follows the picture to start from, or
/// else the control image.
pub fn read(
    arguments: &GenerateArguments,
    model: &Model,
    request: &mut Request,
    progress: &Progress,
) -> Result<[usize; 3]> {
    let mut shape = read_start(arguments, model, request, progress)?;
    if let Some(path) = &arguments.conditioning.control_image {
        let photo = Photo::open(path)?;
        if request.image.is_none() {
            shape = follow_photo(&photo, arguments, model, request);
        }
        note_scaling(path, photo.size(), shape, progress);
        arguments.conditioning.add_control(request, &photo, shape)?;
    }
    Ok(shape)
}

fn read_start(
    arguments: &GenerateArguments,
    model: &Model,
    request: &mut Request,
    progress: &Progress,
) -> Result<[usize; 3]> {
    let Some(path) = &arguments.init_image else { return Ok(model.shape()) };
    let photo = Photo::open(path)?;
    let photo_size = photo.size();
    let shape = follow_photo(&photo, arguments, model, request);
    let image = photo.to_image(shape)?;
    // Only one large picture is held at a time.
    drop(photo);
    if let Some(mask_path) = &arguments.mask {
        let mask = Mask::open(mask_path, photo_size, image.view())?;
        note_mask_kind(mask_path, mask.kind, progress);
        request.mask = Some(mask.repainted);
    }
    note_scaling(path, photo_size, shape, progress);
    request.image = Some(image);
    request.strength = arguments.strength;
    Ok(shape)
}

/// Gives the request the photo's aspect ratio, and returns the shape of its images. A model on pixels keeps its own
/// size, since it makes poor images at any other, and so does one whose graph has a fixed size.
fn follow_photo(photo: &Photo, arguments: &GenerateArguments, model: &Model, request: &mut Request) -> [usize; 3] {
    let manifest = model.manifest();
    let Some(latent) = manifest.latent.as_ref().filter(|_| manifest.size_multiple.is_some()) else {
        return model.shape();
    };
    let [channels, own_height, own_width] = manifest.image_shape(manifest.sample_shape);
    let sizing = Sizing {
        area: own_height * own_width,
        multiple: latent.factor,
        width: arguments.model.width.or(manifest.preset.width),
        height: arguments.model.height.or(manifest.preset.height),
    };
    let ImageSize { width, height } = sizing.for_photo(photo.size());
    request.width = Some(width);
    request.height = Some(height);
    [channels, height, width]
}

fn note_scaling(path: &Path, photo_size: [u32; 2], shape: [usize; 3], progress: &Progress) {
    let [photo_width, photo_height] = photo_size.map(|side| side as usize);
    let [_, height, width] = shape;
    if photo_width == width && photo_height == height {
        return;
    }
    let change = if photo_width * height == photo_height * width { "scaled" } else { "scaled and cropped" };
    progress.note(format!(
        "{} is {photo_width}x{photo_height}, so it is {change} to {width}x{height}; --width and --height change that",
        path.display()
    ));
}

/// Transparency can be meant in several ways, so the user hears which one was taken.
fn note_mask_kind(path: &Path, kind: MaskKind, progress: &Progress) {
    let reading = match kind {
        MaskKind::Painted => "is one colour on a clear layer, so the painted part is repainted",
        MaskKind::Erased => "is the picture with a part erased, so that part is repainted",
        MaskKind::LightOnClear => "has several colours on a clear layer, so the light ones are repainted",
        _ => return,
    };
    progress.note(format!("{} {reading}", path.display()));
}
