//! A folder of pictures as people keep one: nested, and with other files among them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Pipeline;
use super::photo::{Decoding, Photo};
use crate::Stage;
use crate::kernels::Pool;

/// Skipped files that are named one by one, for each reason.
const NAMED: usize = 3;
/// Each thread holds a whole picture, which may be a camera's.
const MOST_THREADS: usize = 4;
/// The most values, and the most images, that are decoded ahead.
const AHEAD: [usize; 2] = [1 << 20, 64];

/// What was passed over, by reason: how many files, and the first few.
#[derive(Default)]
struct Skipped(BTreeMap<&'static str, (usize, Vec<String>)>);

impl Skipped {
    fn add(&mut self, reason: &'static str, detail: impl std::fmt::Display) {
        let (count, named) = self.0.entry(reason).or_default();
        *count += 1;
        named.extend((named.len() < NAMED).then(|| detail.to_string()));
    }
}

pub struct Album {
    folder: PathBuf,
    /// The pictures, in order of name.
    pub paths: Vec<PathBuf>,
    skipped: Skipped,
}

impl Album {
    /// A picture is known by its name or by its contents. Captions, which are `.txt` files, are
    /// passed over in silence if `has_captions`.
    pub fn list(folder: &Path, has_captions: bool) -> Result<Self> {
        folder
            .read_dir()
            .with_context(|| format!("cannot list --data {}; name a folder of pictures", folder.display()))?;
        let (paths, skipped) = walk(folder, has_captions);
        Ok(Self { folder: folder.into(), paths, skipped })
    }

    /// Passes each picture that can be read to `take`, in order, as its number and the model's image.
    /// Says what was used and what was not, and fails if nothing was.
    pub fn read(
        mut self,
        model: &mut Pipeline,
        decoding: Decoding,
        mut take: impl FnMut(&mut Pipeline, usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let (shape, progress, mut used) = (model.shape(), model.progress().clone(), 0);
        let threads = if model.device().low_memory { 1 } else { model.device().thread_count().min(MOST_THREADS) };
        let (mut pool, ahead) =
            (Pool::new(threads)?, (AHEAD[0] / shape.iter().product::<usize>()).clamp(threads, AHEAD[1]));
        for first in (0..self.paths.len()).step_by(ahead) {
            let mut images: Vec<_> =
                (first..self.paths.len().min(first + ahead)).map(|number| (number, None)).collect();
            pool.for_each(&mut vec![(); threads], &mut images, |(), (number, image)| {
                *image = Some(Photo::open(&self.paths[*number], decoding).map(|photo| photo.to_image(shape)));
            });
            for (number, image) in images.into_iter().filter_map(|(number, image)| Some((number, image?))) {
                used += usize::from(image.is_ok());
                match image {
                    Ok(image) => take(model, number, image?.into_iter().collect())?,
                    Err(error) => self.skipped.add("damaged or too large", error),
                }
                progress.go_on(Stage::Read, number + 1, self.paths.len())?;
            }
        }
        for (reason, (count, named)) in &self.skipped.0 {
            let more = if *count > named.len() { format!("; and {} more", count - named.len()) } else { String::new() };
            progress.note(&format!("skipped {count} {reason}: {}{more}", named.join("; ")));
        }
        let folder = self.folder.display();
        ensure!(used > 0, "--data {folder} holds no PNG, JPEG, WebP, BMP or GIF picture that can be read");
        progress.note(&format!("using {used} picture{} from {folder}", if used == 1 { "" } else { "s" }));
        Ok(())
    }
}

fn walk(folder: &Path, has_captions: bool) -> (Vec<PathBuf>, Skipped) {
    let mut paths = Vec::new();
    let (mut skipped, mut entries) = (
        Skipped::default(),
        walkdir::WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter(),
    );
    while let Some(entry) = entries.next() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => {
                skipped.add("that cannot be opened", error);
                continue;
            }
        };
        let (path, is_folder) = (entry.path(), entry.file_type().is_dir());
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "__MACOSX";
        // A run's own sample grids must not become its data.
        let is_model = is_folder && path.join(crate::bundle::MANIFEST).exists();
        let format = || image::ImageReader::open(path).ok()?.with_guessed_format().ok()?.format();
        if is_hidden || is_model {
            if is_hidden {
                skipped.add("hidden", path.display());
            }
            if is_folder {
                entries.skip_current_dir();
            }
        } else if entry.file_type().is_file() && format().is_some_and(|format| format.reading_enabled()) {
            paths.push(entry.into_path());
        } else if !(is_folder
            || has_captions && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt")))
        {
            skipped.add("not in PNG, JPEG, WebP, BMP or GIF", path.display());
        }
    }
    (paths, skipped)
}
