//! The readers on files that PyTorch, `gguf` and `safetensors` wrote (`tests/fixtures/formats/make.py`), and on damaged
//! copies of those.

use std::path::{Path, PathBuf};

use rand_mt::Mt;

use crate::checkpoint::{TensorFile, shard_names};
use crate::tensor::{MappedTensor, TensorMap};

const EXPECTED: &str = "expected";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/formats").join(name)
}

/// The files that have their tensors beside them as `f32`.
fn samples() -> Vec<PathBuf> {
    let paths = fixture("").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_expected = |path: &PathBuf| path.extension().is_some_and(|extension| extension == EXPECTED);
    let mut samples: Vec<PathBuf> = paths.filter(is_expected).map(|path| path.with_extension("")).collect();
    samples.sort();
    assert!(samples.len() >= 7);
    samples
}

/// All but the tensors that are there to be refused.
fn readable(path: &Path) -> TensorMap {
    let rename = |key: &str| (!key.starts_with("unread")).then(|| key.to_owned());
    TensorFile::open(path).unwrap().tensors(rename).unwrap()
}

fn only(file: &TensorFile, wanted: &str) -> anyhow::Result<MappedTensor> {
    Ok(file.tensors(|key| (key == wanted).then(String::new))?.remove("").unwrap())
}

/// Zeros keep their signs, and all NaNs are equal.
fn bits(values: &[f32]) -> Vec<Option<u32>> {
    values.iter().map(|value| (!value.is_nan()).then(|| value.to_bits())).collect()
}

#[test]
fn each_tensor_has_the_key_shape_and_values_that_its_writer_reads() {
    for sample in samples() {
        let actual = readable(&sample);
        let expected = readable(&sample.with_added_extension(EXPECTED));
        let keys = |tensors: &TensorMap| tensors.iter().map(|(key, _)| key.to_owned()).collect::<Vec<_>>();
        assert_eq!(keys(&actual), keys(&expected), "{sample:?}");
        for (key, tensor) in actual.iter() {
            assert_eq!(tensor.shape(), expected.shape(key), "{sample:?} {key}");
            assert_eq!(bits(&tensor.values()), bits(&expected.values(key)), "{sample:?} {key}");
        }
    }
}

#[test]
fn rows_and_reshaping_keep_the_values_in_any_layout() {
    for sample in samples() {
        for (key, tensor) in readable(&sample).iter() {
            let values = bits(&tensor.values());
            assert_eq!(bits(&tensor.reshaped(vec![1, tensor.len()]).unwrap().values()), values, "{key}");
            assert!(tensor.reshaped(vec![tensor.len() + 1]).is_none());
            let Some(&rows @ 2..) = tensor.shape().first() else { continue };
            let row_len = tensor.len() / rows;
            assert!(tensor.rows(0..rows + 1).is_none());
            if row_len.is_multiple_of(tensor.dtype().block_len()) {
                assert_eq!(bits(&tensor.rows(0..1).unwrap().values()), values[..row_len], "{key}");
                assert_eq!(bits(&tensor.rows(1..rows).unwrap().values()), values[row_len..], "{key}");
            } else {
                assert!(tensor.rows(1..rows).is_none());
            }
        }
    }
}

#[test]
fn a_tensor_that_cannot_be_read_is_refused_by_name_when_it_is_asked_for() {
    let cases = [
        ["zip.pt", "unread_complex", "complex64"],
        ["legacy.pt", "unread_complex", "complex64"],
        ["zip.pt", "unread_sparse", "sparse"],
        ["zip.pt", "unread_negated", "negated"],
        ["zip.pt", "unread_expanded", "[1000000, 1000000]"],
        ["blocks.gguf", "unread", "IQ2_XXS"],
        ["types.safetensors", "unread", "F8_E8M0"],
    ];
    for [name, key, cause] in cases {
        let message = only(&TensorFile::open(&fixture(name)).unwrap(), key).unwrap_err().to_string();
        assert!([name, key, cause].iter().all(|word| message.contains(word)), "{message}");
    }
}

#[test]
fn shards_of_any_formats_are_one_file_unless_they_share_a_key() {
    let shards = TensorFile::open_shards(&[fixture("embedding.pt"), fixture("blocks.gguf")]).unwrap();
    assert_eq!(shards.shape("string_to_param.*"), Some(&[2, 4][..]));
    assert_eq!(only(&shards, "Q4_0").unwrap().file().path(), fixture("blocks.gguf"));
    assert_eq!(shards.metadata("general.architecture"), Some("sd1"));
    let message = TensorFile::open_shards(&[fixture("zip.pt"), fixture("legacy.pt")]).err().unwrap().to_string();
    assert!(message.contains("zip.pt and") && message.contains("legacy.pt both"), "{message}");
}

#[test]
fn an_index_names_only_files_beside_it() {
    let index = tempfile::NamedTempFile::new().unwrap();
    let names = |name: &str| {
        let text = serde_json::json!({"metadata": {}, "weight_map": {"a": "2.bin", "b": name, "c": "2.bin"}});
        std::fs::write(&index, text.to_string()).unwrap();
        shard_names(index.path())
    };
    assert_eq!(names("1.bin").unwrap(), ["1.bin", "2.bin"]);
    for name in ["../1.bin", "/1.bin", "a/../../1.bin", "..\\1.bin", "..", ""] {
        assert!(names(name).unwrap_err().to_string().contains("outside its folder"), "{name}");
    }
}

fn damage(bytes: &mut Vec<u8>, random: &mut Mt) {
    let mut below = |limit: usize| random.next_u32() as usize % limit;
    // The headers of most formats are at the start.
    let reach = if below(2) == 0 { bytes.len() } else { bytes.len().min(2000) };
    let at = below(reach);
    let end = bytes.len().min(at + 1 + below(8));
    match below(12) {
        0 => bytes.truncate(at + 1),
        1 => bytes[at..end].fill(0xFF),
        2 => bytes[at..end].fill(0),
        3 | 4 => {
            let to = below(bytes.len() - (end - at) + 1);
            bytes.copy_within(at..end, to);
        }
        5..=7 => bytes[at] ^= 1 << below(8),
        _ => bytes[at] = below(256) as u8,
    }
}

#[test]
fn damaged_files_are_read_or_refused_by_name_without_a_panic() {
    let mut random = Mt::new(15);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("damaged.bin");
    for sample in samples() {
        let whole = std::fs::read(&sample).unwrap();
        let mut refused = 0;
        for round in 0..1000 {
            let mut bytes = whole.clone();
            (0..=round % 3).for_each(|_| damage(&mut bytes, &mut random));
            std::fs::write(&path, bytes).unwrap();
            match TensorFile::open(&path) {
                Ok(file) => {
                    for tensor in file.keys().filter_map(|key| only(&file, key).ok()) {
                        assert_eq!(tensor.values().len(), tensor.len());
                    }
                }
                Err(error) => {
                    assert!(error.to_string().contains("damaged.bin"), "{error:#}");
                    refused += 1;
                }
            }
            std::fs::remove_file(&path).unwrap();
        }
        // Both outcomes must be common, or the damage does not reach far into the reader.
        assert!((20..980).contains(&refused), "{sample:?} {refused}");
    }
}
