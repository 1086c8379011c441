//! A folder of pictures as people keep one: nested, and with other files among them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::Progress;

/// Skipped files that are named one by one, for each reason.
const NAMED: usize = 3;

/// What was passed over, by reason: how many files, and the first few.
#[derive(Default)]
pub struct Skipped(BTreeMap<&'static str, (usize, Vec<String>)>);

impl Skipped {
    pub fn add(&mut self, reason: &'static str, detail: impl std::fmt::Display) {
        let (count, named) = self.0.entry(reason).or_default();
        *count += 1;
        named.extend((named.len() < NAMED).then(|| detail.to_string()));
    }

    /// Says what was used and what was not, and fails if nothing was.
    pub fn report(&self, used: usize, folder: &Path, progress: &Progress) -> Result<()> {
        for (reason, (count, named)) in &self.0 {
            let more = if *count > named.len() { format!("; and {} more", count - named.len()) } else { String::new() };
            progress.note(&format!("skipped {count} {reason}: {}{more}", named.join("; ")));
        }
        ensure!(used > 0, "--data {} holds no PNG, JPEG, WebP, BMP or GIF picture that can be read", folder.display());
        progress.note(&format!("using {used} picture{} from {}", if used == 1 { "" } else { "s" }, folder.display()));
        Ok(())
    }
}

/// Passes each picture under `folder` to `visit`, in order of name. A picture is known by its name
/// or by its contents. Captions, which are `.txt` files, are passed over in silence if `has_captions`.
pub fn for_each_picture(
    folder: &Path,
    has_captions: bool,
    mut visit: impl FnMut(PathBuf, &mut Skipped) -> Result<()>,
) -> Result<Skipped> {
    folder.read_dir().with_context(|| format!("cannot list --data {}; name a folder of pictures", folder.display()))?;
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
            visit(entry.into_path(), &mut skipped)?;
        } else if !(is_folder
            || has_captions && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt")))
        {
            skipped.add("not in PNG, JPEG, WebP, BMP or GIF", path.display());
        }
    }
    Ok(skipped)
}
