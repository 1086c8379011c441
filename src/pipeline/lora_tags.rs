//! Adapters that a prompt names, as `<lora:name:0.7>`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use walkdir::WalkDir;

use crate::checkpoint::adapter::Adapter;
use crate::error::{Field, invalid, require};

/// The web UI's extension for LyCORIS has had a tag of its own.
const OPENINGS: [&str; 2] = ["<lora:", "<lyco:"];
/// In the order of preference.
const EXTENSIONS: [&str; 6] = ["safetensors", "gguf", "ckpt", "pt", "pth", "bin"];

pub struct Tagged<'a> {
    /// The prompt without its tags.
    pub text: String,
    /// What stands between each tag's colon and its end.
    pub tags: Vec<&'a str>,
}

pub fn split(prompt: &str) -> Tagged<'_> {
    let mut tagged = Tagged { text: String::new(), tags: Vec::new() };
    for part in prompt.split_inclusive('>') {
        let opening =
            OPENINGS.iter().filter_map(|opening| Some(part.find(opening)?..part.find(opening)? + opening.len()));
        match opening.min_by_key(|opening| opening.start).filter(|_| part.ends_with('>')) {
            Some(opening) => {
                tagged.text += &part[..opening.start];
                tagged.tags.push(&part[opening.end..part.len() - 1]);
            }
            None => tagged.text += part,
        }
    }
    tagged
}

/// The adapter that a tag names. A prompt may come from anyone, so it reaches no file outside `folder`.
pub fn adapter(tag: &str, folder: Option<&Path>) -> Result<Adapter> {
    let (name, strength) = tag.split_once(':').unwrap_or((tag, "1"));
    let strength = strength.trim().parse().ok().filter(|strength: &f32| strength.is_finite());
    let strength =
        strength.ok_or_else(|| invalid!(Field::Prompt, " has <lora:{tag}>, but a tag has a name and one number"))?;
    let folder = folder.ok_or_else(|| {
        invalid!(Field::Prompt, " has <lora:{tag}>; name the folder of adapters with ", Field::LoraDir)
    })?;
    let mut found = files_named(name.trim(), folder);
    let place = folder.display();
    found.sort();
    let Some(best) = found.first() else {
        return Err(invalid!(
            Field::Prompt,
            " has <lora:{tag}>, but there is no such file in ",
            Field::LoraDir,
            " {place}"
        ));
    };
    if let Some(other) = found.get(1) {
        let both = format!("{} and {}", best.path.display(), other.path.display());
        require!(
            other.rank != best.rank,
            Field::Prompt,
            " has <lora:{tag}>, which fits {both}; put its folder before its name"
        );
    }
    Ok(Adapter::new(&best.path).with_strength(strength))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    rank: Rank,
    path: PathBuf,
}

/// The least is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    has_other_case: bool,
    /// Whether the name leaves out folders.
    is_deeper: bool,
    extension: usize,
}

/// A name may have its extension, and any of the folders before it.
fn files_named(name: &str, folder: &Path) -> Vec<Candidate> {
    let lower_case = |path: &Path| PathBuf::from(path.to_string_lossy().to_lowercase());
    let wanted = Path::new(name);
    let candidate = |path: PathBuf| {
        let extension =
            EXTENSIONS.iter().position(|known| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(known)))?;
        let within = path.strip_prefix(folder).ok()?;
        let spellings = [within.with_extension(""), within.into()];
        let spelling = spellings
            .into_iter()
            .find(|spelling| !name.is_empty() && lower_case(spelling).ends_with(lower_case(wanted)))?;
        let is_deeper = spelling.iter().count() > wanted.iter().count();
        Some(Candidate { rank: Rank { has_other_case: !spelling.ends_with(wanted), is_deeper, extension }, path })
    };
    let entries = WalkDir::new(folder).follow_links(true).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_file()).filter_map(|entry| candidate(entry.into_path())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_leave_the_prompt_and_other_angle_brackets_stay() {
        let Tagged { text, tags } = split("a <cat-toy><lora:ink:0.5> b <lyco:x>, <lora:open");
        assert_eq!(text, "a <cat-toy> b , <lora:open");
        assert_eq!(tags, ["ink:0.5", "x"]);
    }

    #[test]
    fn a_name_finds_one_file_within_the_folder() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("in");
        for file in
            ["in/ink.v2.safetensors", "in/a/ink.v2.safetensors", "in/a/Oil.PT", "in/a/x.bin", "in/b/x.bin", "out.pt"]
        {
            std::fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(file), "").unwrap();
        }
        let found = |tag: &str| {
            adapter(tag, Some(&folder)).map(|adapter| adapter.path.strip_prefix(&folder).unwrap().to_owned()).ok()
        };
        assert_eq!(found("ink.v2:1"), Some("ink.v2.safetensors".into()));
        assert_eq!(found("oil"), Some("a/Oil.PT".into()));
        assert_eq!(found("b/x.bin"), Some("b/x.bin".into()));
        for tag in ["x", "../out", "", "oil:1:2", &root.path().join("out.pt").to_string_lossy()] {
            assert_eq!(found(tag), None, "{tag}");
        }
    }
}
