//! A folder of pictures as people keep one: nested, and with other files among them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use image::ImageReader;
use ndarray::Array3;
use walkdir::{DirEntry, WalkDir};

use super::decode::Decoding;
use super::photo::Photo;
use crate::error::{Field, message};
use crate::kernels::Pool;
use crate::progress::{Progress, Stage};

/// How many skipped files are named, for each reason.
const MOST_EXAMPLES: usize = 3;
/// Each thread holds a whole picture, which may be a camera's.
const MOST_THREADS: usize = 4;
/// Bounds on the batch of images that the threads decode before any is handed on.
const MOST_BATCH_VALUES: usize = 1 << 20;
const MOST_BATCH_IMAGES: usize = 64;

pub struct ImageFolder {
    folder: PathBuf,
    /// The pictures, in order of name.
    pub paths: Vec<PathBuf>,
    skipped: SkippedFiles,
}

pub struct ReadOptions {
    /// Of each image, as `[channels, height, width]`.
    pub shape: [usize; 3],
    pub decoding: Decoding,
    /// The most threads to use.
    pub threads: usize,
}

/// What one thread makes of one file.
struct Slot<'a> {
    path: &'a Path,
    outcome: Option<Outcome>,
}

enum Outcome {
    /// The file is skipped.
    Unreadable(anyhow::Error),
    /// A failure here is not the file's, and so ends the reading.
    Fitted(Result<Array3<f32>>),
}

impl ImageFolder {
    /// A picture is known by its name or by its contents. Captions, which are `.txt` files, are skipped in silence
    /// if `has_captions`. So are the folders that `is_model`, since a run's own sample grids must not become its data.
    pub fn list(folder: &Path, has_captions: bool, is_model: impl Fn(&Path) -> bool) -> Result<Self> {
        folder.read_dir().with_context(|| {
            message!("cannot list ", Field::Data, " ", folder.display(), "; name a folder of pictures")
        })?;
        let mut paths = Vec::new();
        let mut skipped = SkippedFiles::default();
        let mut entries = WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = entries.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    skipped.add("that cannot be opened", error);
                    continue;
                }
            };
            let path = entry.path();
            let is_folder = entry.file_type().is_dir();
            if is_hidden(&entry) {
                skipped.add("hidden", path.display());
                if is_folder {
                    entries.skip_current_dir();
                }
            } else if is_folder {
                if is_model(path) {
                    entries.skip_current_dir();
                }
            } else if is_picture(&entry) {
                paths.push(entry.into_path());
            } else if !(has_captions && is_caption(path)) {
                skipped.add("not in PNG, JPEG, WebP, BMP or GIF", path.display());
            }
        }
        Ok(Self { folder: folder.into(), paths, skipped })
    }

    /// Passes each picture that can be read to `take`, in order, as its index in [`Self::paths`] and its image.
    /// Says what was used and what was not, and fails if nothing was.
    pub fn read(
        mut self,
        options: &ReadOptions,
        progress: &Progress,
        mut take: impl FnMut(usize, Vec<f32>) -> Result<()>,
    ) -> Result<()> {
        let threads = options.threads.clamp(1, MOST_THREADS);
        let mut pool = Pool::new(threads)?;
        let image_len: usize = options.shape.iter().product();
        let batch_size = (MOST_BATCH_VALUES / image_len).clamp(threads, MOST_BATCH_IMAGES);
        let mut used = 0;
        let outcomes = self.paths.chunks(batch_size).flat_map(|paths| read_batch(&mut pool, paths, options));
        for (index, outcome) in outcomes.enumerate() {
            match outcome {
                Outcome::Unreadable(error) => self.skipped.add("damaged or too large", error),
                Outcome::Fitted(image) => {
                    take(index, image?.into_iter().collect())?;
                    used += 1;
                }
            }
            progress.go_on(Stage::Read, index + 1, self.paths.len())?;
        }
        self.skipped.report(progress);
        let folder = self.folder.display();
        ensure!(
            used > 0,
            message!(Field::Data, " {folder} holds no PNG, JPEG, WebP, BMP or GIF picture that can be read")
        );
        let pictures = if used == 1 { "picture" } else { "pictures" };
        progress.note(format!("using {used} {pictures} from {folder}"));
        Ok(())
    }
}

/// Reads the files in parallel, and returns an outcome for each, in order.
fn read_batch(pool: &mut Pool, paths: &[PathBuf], options: &ReadOptions) -> Vec<Outcome> {
    let mut slots: Vec<Slot> = paths.iter().map(|path| Slot { path, outcome: None }).collect();
    let mut thread_states = vec![(); pool.threads()];
    // The threads take turns with large pictures, so that only one is in memory.
    let large_picture = Mutex::new(());
    pool.for_each(&mut thread_states, &mut slots, |(), slot| {
        let mut _guard = None;
        let wait_for_turn = || _guard = Some(large_picture.lock().unwrap_or_else(PoisonError::into_inner));
        slot.outcome = Some(match Photo::open_with_hook(slot.path, options.decoding, wait_for_turn) {
            Ok(photo) => Outcome::Fitted(photo.to_image(options.shape)),
            Err(error) => Outcome::Unreadable(error),
        });
    });
    slots.into_iter().filter_map(|slot| slot.outcome).collect()
}

fn is_hidden(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".") || entry.file_name() == "__MACOSX"
}

fn is_picture(entry: &DirEntry) -> bool {
    let format = || ImageReader::open(entry.path()).ok()?.with_guessed_format().ok()?.format();
    // Opening a pipe or a device might never return.
    entry.file_type().is_file() && format().is_some_and(|format| format.reading_enabled())
}

fn is_caption(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt"))
}

#[derive(Default)]
struct SkippedFiles {
    by_reason: BTreeMap<&'static str, SkippedGroup>,
}

#[derive(Default)]
struct SkippedGroup {
    count: usize,
    examples: Vec<String>,
}

impl SkippedFiles {
    fn add(&mut self, reason: &'static str, example: impl Display) {
        let group = self.by_reason.entry(reason).or_default();
        group.count += 1;
        if group.examples.len() < MOST_EXAMPLES {
            group.examples.push(example.to_string());
        }
    }

    fn report(&self, progress: &Progress) {
        for (reason, SkippedGroup { count, examples }) in &self.by_reason {
            let mut note = format!("skipped {count} {reason}: {}", examples.join("; "));
            if *count > examples.len() {
                note += &format!("; and {} more", count - examples.len());
            }
            progress.note(note);
        }
    }
}
