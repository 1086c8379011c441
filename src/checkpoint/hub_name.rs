//! How a user names a repository on the Hugging Face hub, a revision of it, and a file or folder in it.

use std::fmt;
use std::path::Path;

use percent_encoding::percent_decode_str;

const DEFAULT_REVISION: &str = "main";
const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
/// Before anything is downloaded, only its extension tells a file from a folder.
const WEIGHTS_EXTENSIONS: [&str; 7] = ["safetensors", "sft", "ckpt", "gguf", "bin", "pt", "pth"];

#[derive(Clone, Debug, PartialEq)]
pub struct HubName {
    /// `owner/name`.
    pub repository: String,
    /// A branch, a tag, a commit, or a ref such as `refs/pr/3`.
    pub revision: String,
    /// A file or a folder in the repository. It is empty for the whole.
    path: String,
}

impl HubName {
    /// `owner/name[@revision][/path]`, unless it is more likely a local path that has been mistyped.
    pub fn parse(text: &str) -> Option<Self> {
        if let Some((repository, rest)) = text.split_once('@') {
            return Self::at_revision(repository, rest);
        }
        let (repository, path) = split_repository(text);
        let is_repository = text == repository && !is_weights_file(text) && !has_extension(text, "onnx");
        if !is_repository && !is_weights_file(path) {
            return None;
        }
        Self::new(repository, DEFAULT_REVISION, path)
    }

    /// The address of a repository's page, of a folder's, or of a file of weights, as a browser shows it.
    pub fn parse_address(address: &str) -> Option<Self> {
        let (host, rest) = address.strip_prefix("https://")?.split_once('/')?;
        if !HOSTS.contains(&host) {
            return None;
        }
        let (repository, page) = split_repository(rest.split(['?', '#']).next()?.trim_end_matches('/'));
        if page.is_empty() {
            return Self::new(repository, DEFAULT_REVISION, "");
        }
        let (view, rest) = page.split_once('/')?;
        let encoded = Self::at_revision(repository, rest)?;
        let name = Self::new(repository, &encoded.revision, &decode(&encoded.path)?)?;
        match view {
            "tree" => Some(name),
            "blob" | "resolve" if name.file().is_some() => Some(name),
            _ => None,
        }
    }

    /// `rest` is a revision and then any path. As in `huggingface_hub`, a slash in a branch's name is written `%2F`.
    fn at_revision(repository: &str, rest: &str) -> Option<Self> {
        let is_ref = rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/");
        let (revision, path) = split_after(rest, if is_ref { 3 } else { 1 });
        Self::new(repository, &decode(revision)?, path)
    }

    fn new(repository: &str, revision: &str, path: &str) -> Option<Self> {
        let is_valid =
            is_repository_id(repository) && stays_inside(revision) && (path.is_empty() || stays_inside(path));
        is_valid.then(|| Self { repository: repository.into(), revision: revision.into(), path: path.into() })
    }

    /// The file's path in the repository, if it names one file.
    pub fn file(&self) -> Option<&str> {
        is_weights_file(&self.path).then_some(&self.path)
    }

    /// The path in the repository of a file in the folder that it names.
    pub fn path_of(&self, file: &str) -> String {
        if self.path.is_empty() { file.into() } else { format!("{}/{file}", self.path) }
    }

    fn path_after(&self, start: &str) -> String {
        if self.path.is_empty() { start.into() } else { format!("{start}/{}", self.path) }
    }
}

/// The shortest form that [`HubName::parse`] reads back.
impl fmt::Display for HubName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plain = self.path_after(&self.repository);
        if Self::parse(&plain).as_ref() == Some(self) {
            return formatter.write_str(&plain);
        }
        let is_pull_request =
            self.revision.strip_prefix("refs/pr/").is_some_and(|number| number.parse::<u32>().is_ok());
        let revision =
            if is_pull_request { self.revision.clone() } else { self.revision.replace('%', "%25").replace('/', "%2F") };
        formatter.write_str(&self.path_after(&format!("{}@{revision}", self.repository)))
    }
}

/// The first `count` parts of a path, and the rest.
fn split_after(path: &str, count: usize) -> (&str, &str) {
    path.match_indices('/').nth(count - 1).map_or((path, ""), |(at, _)| (&path[..at], &path[at + 1..]))
}

fn split_repository(path: &str) -> (&str, &str) {
    split_after(path, 2)
}

fn decode(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into())
}

fn has_extension(path: &str, extension: &str) -> bool {
    Path::new(path).extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

fn is_weights_file(path: &str) -> bool {
    WEIGHTS_EXTENSIONS.iter().any(|extension| has_extension(path, extension))
}

/// Whether `text` is `owner/name` in the letters that the hub allows.
fn is_repository_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

/// Revisions and paths become paths in the hub's cache, which they must not lead out of.
fn stays_inside(path: &str) -> bool {
    let has_odd_letter = path.contains(|letter: char| letter.is_control() || "\\:".contains(letter));
    !has_odd_letter && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Option<HubName> {
        HubName::parse_address(text).or_else(|| HubName::parse(text))
    }

    #[test]
    fn each_form_gives_its_revision_and_path_and_is_read_back_from_its_shortest() {
        let cases = [
            ["a/b", "main", "", "a/b"],
            ["a/b@main", "main", "", "a/b"],
            ["a/b@v1.0", "v1.0", "", "a/b@v1.0"],
            ["a/b@refs/pr/3", "refs/pr/3", "", "a/b@refs/pr/3"],
            ["a/b@new%2Fvae/x.pt", "new/vae", "x.pt", "a/b@new%2Fvae/x.pt"],
            ["a/b/in/x.safetensors", "main", "in/x.safetensors", "a/b/in/x.safetensors"],
            ["a/b@refs/pr/3/x.ckpt", "refs/pr/3", "x.ckpt", "a/b@refs/pr/3/x.ckpt"],
            ["https://huggingface.co/a/b/", "main", "", "a/b"],
            ["https://hf.co/a/b/tree/fp16", "fp16", "", "a/b@fp16"],
            ["https://huggingface.co/a/b/tree/main/vae", "main", "vae", "a/b@main/vae"],
            ["https://huggingface.co/a/b/blob/refs%2Fpr%2F3/x.gguf", "refs/pr/3", "x.gguf", "a/b@refs/pr/3/x.gguf"],
            ["https://huggingface.co/a/b/resolve/main/x%20y.pt?download=true", "main", "x y.pt", "a/b/x y.pt"],
            ["https://huggingface.co/a/b/resolve/main/x%402.pt", "main", "x@2.pt", "a/b@main/x@2.pt"],
        ];
        for [text, revision, path, shortest] in cases {
            let name = parse(text).unwrap();
            assert_eq!(name, HubName { repository: "a/b".into(), revision: revision.into(), path: path.into() });
            assert_eq!(name.to_string(), shortest);
            assert_eq!(parse(shortest), Some(name));
        }
    }

    #[test]
    fn paths_and_other_pages_are_not_hub_names() {
        let others = [
            "b",
            "./a/b",
            "/a/b/x.pt",
            "a/b/",
            "a/b/c",
            "models/x.safetensors",
            "models/x.ONNX",
            "a/b@",
            "a/b@..",
            "a/b@%2E%2E%2Fx",
            "a/b/../x.pt",
            "https://example.com/a/b",
            "https://huggingface.co/a/b/discussions/3",
            "https://huggingface.co/a/b/blob/main/README.md",
            "https://huggingface.co/a/b/blob/main/%2E%2E/x.pt",
        ];
        for text in others {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
