//! GGUF, as stable-diffusion.cpp and ComfyUI-GGUF write it: metadata, a list of tensors, and then their bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::cursor::Cursor;
use super::header::{Header, LONGEST_KEY, Listed, MOST_AXES, MOST_TENSORS, damaged, printable, unsupported_type};
use crate::files::MappedFile;
use crate::tensor::{DType, MappedTensor, Quantisation};

const SIGNATURE: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: usize = 32;
/// The largest real headers hold a language model's vocabulary, in about 10 MB.
const LONGEST_HEADER: usize = 32 << 20;
/// ComfyUI-GGUF reshapes a convolution's weights into rows that it can quantise. This, followed by the tensor's name,
/// is the key of the true shape.
const ORIGINAL_SHAPE: &str = "comfy.gguf.orig_shape.";

/// The codes of the types of metadata that are treated apart from the rest.
const UINT32: u64 = 4;
const INT32: u64 = 5;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

#[derive(Default)]
struct Metadata {
    texts: BTreeMap<String, String>,
    alignment: Option<usize>,
    original_shapes: BTreeMap<String, Vec<usize>>,
}

struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    type_code: u64,
    /// From the start of the tensors' bytes.
    offset: usize,
}

pub fn recognises(bytes: &[u8]) -> bool {
    bytes.starts_with(SIGNATURE)
}

pub fn read(file: &Arc<MappedFile>) -> Result<Header> {
    let mut cursor = Cursor::new(&file[..file.len().min(LONGEST_HEADER)]);
    cursor.take(SIGNATURE.len() as u64)?;
    let version = cursor.unsigned(4)?;
    ensure!(
        matches!(version, 2 | 3),
        "its version is {version}, but fewstep reads only versions 2 and 3, in little-endian; convert the model again"
    );
    let tensor_count = read_count(&mut cursor, 8, MOST_TENSORS, "tensors")?;
    let field_count = read_count(&mut cursor, 8, MOST_TENSORS, "fields of metadata")?;
    let mut metadata = Metadata::default();
    for _ in 0..field_count {
        metadata.read_field(&mut cursor)?;
    }
    let infos: Vec<TensorInfo> = (0..tensor_count).map(|_| TensorInfo::read(&mut cursor)).collect::<Result<_>>()?;
    let data_start = cursor.position().next_multiple_of(metadata.alignment.unwrap_or(DEFAULT_ALIGNMENT));

    let mut tensors = BTreeMap::new();
    for info in infos {
        let shape = metadata.original_shapes.remove(&info.name).unwrap_or_else(|| info.shape.clone());
        let tensor = match dtype(info.type_code) {
            Some(dtype) => Ok(info.map(file, data_start, dtype, &shape)?),
            None => Err(unsupported_type(unsupported_name(info.type_code))),
        };
        let is_new = tensors.insert(info.name.clone(), Listed { shape, tensor }).is_none();
        ensure!(is_new, damaged(format_args!("it has two tensors called `{}`", printable(&info.name))));
    }
    Ok(Header { tensors, metadata: metadata.texts })
}

/// A count that takes `size` bytes.
fn read_count(cursor: &mut Cursor, size: u64, most: usize, what: &str) -> Result<usize> {
    let count = cursor.unsigned(size)?;
    ensure!(count <= most as u64, damaged(format_args!("it claims {count} {what}, and the limit is {most}")));
    Ok(count as usize)
}

fn read_size(cursor: &mut Cursor, size: u64) -> Result<usize> {
    // A size that this machine cannot hold is refused later, as one that runs past the end.
    Ok(cursor.unsigned(size)?.try_into().unwrap_or(usize::MAX))
}

/// The specification allows a tensor's name 64 bytes, but stable-diffusion.cpp writes longer ones.
fn read_name(cursor: &mut Cursor) -> Result<String> {
    let len = read_count(cursor, 8, LONGEST_KEY, "bytes for a name")?;
    Ok(String::from_utf8_lossy(cursor.take(len as u64)?).into())
}

impl Metadata {
    fn read_field(&mut self, cursor: &mut Cursor) -> Result<()> {
        let key = read_name(cursor)?;
        match cursor.unsigned(4)? {
            STRING => {
                self.texts.insert(key, String::from_utf8_lossy(cursor.counted(8)?).into());
            }
            UINT32 if key == "general.alignment" => {
                let alignment = read_size(cursor, 4)?;
                ensure!(alignment.is_power_of_two(), damaged(format_args!("its alignment is {alignment}")));
                self.alignment = Some(alignment);
            }
            ARRAY => self.read_array(&key, cursor)?,
            number_type => {
                cursor.take(number_size(number_type)?)?;
            }
        }
        Ok(())
    }

    fn read_array(&mut self, key: &str, cursor: &mut Cursor) -> Result<()> {
        let item_type = cursor.unsigned(4)?;
        if let Some(name) = key.strip_prefix(ORIGINAL_SHAPE).filter(|_| item_type == INT32) {
            let rank = read_count(cursor, 8, MOST_AXES, "axes for a tensor")?;
            let shape = (0..rank).map(|_| read_size(cursor, 4)).collect::<Result<_>>()?;
            self.original_shapes.insert(name.into(), shape);
            return Ok(());
        }
        let len = cursor.unsigned(8)?;
        if item_type == STRING {
            (0..len).try_for_each(|_| cursor.counted(8).map(drop))
        } else {
            cursor.take(len.saturating_mul(number_size(item_type)?)).map(drop)
        }
    }
}

/// The bytes that a number of this type of metadata takes.
fn number_size(type_code: u64) -> Result<u64> {
    match type_code {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        ARRAY => Err(damaged("its metadata has nested arrays")),
        _ => Err(damaged(format_args!("its metadata has the unknown type {type_code}"))),
    }
}

impl TensorInfo {
    fn read(cursor: &mut Cursor) -> Result<Self> {
        let name = read_name(cursor)?;
        let rank = read_count(cursor, 4, MOST_AXES, "axes for a tensor")?;
        let mut shape: Vec<usize> = (0..rank).map(|_| read_size(cursor, 8)).collect::<Result<_>>()?;
        // ggml lists the fastest axis first. The values lie as PyTorch has them.
        shape.reverse();
        Ok(Self { name, shape, type_code: cursor.unsigned(4)?, offset: read_size(cursor, 8)? })
    }

    fn map(&self, file: &Arc<MappedFile>, data_start: usize, dtype: DType, shape: &[usize]) -> Result<MappedTensor> {
        let name = printable(&self.name);
        let row_len = self.shape.last().unwrap_or(&1);
        ensure!(
            row_len.is_multiple_of(dtype.block_len()),
            damaged(format_args!("the rows of tensor `{name}` have {row_len} values, which is not whole blocks"))
        );
        let stored = MappedTensor::new(file, data_start.saturating_add(self.offset), dtype, self.shape.clone())
            .ok_or_else(|| damaged(format_args!("it is cut short, and tensor `{name}` runs past its end")))?;
        stored
            .reshaped(shape.into())
            .ok_or_else(|| damaged(format_args!("its metadata misstates the shape of `{name}`")))
    }
}

/// By the codes of `enum ggml_type`.
fn dtype(code: u64) -> Option<DType> {
    Some(match code {
        0 => DType::F32,
        1 => DType::F16,
        2 => DType::Quantised(Quantisation::Q4_0),
        3 => DType::Quantised(Quantisation::Q4_1),
        6 => DType::Quantised(Quantisation::Q5_0),
        7 => DType::Quantised(Quantisation::Q5_1),
        8 => DType::Quantised(Quantisation::Q8_0),
        10 => DType::Quantised(Quantisation::Q2K),
        11 => DType::Quantised(Quantisation::Q3K),
        12 => DType::Quantised(Quantisation::Q4K),
        13 => DType::Quantised(Quantisation::Q5K),
        14 => DType::Quantised(Quantisation::Q6K),
        20 => DType::Quantised(Quantisation::Iq4Nl),
        23 => DType::Quantised(Quantisation::Iq4Xs),
        24 => DType::I8,
        25 => DType::I16,
        26 => DType::I32,
        27 => DType::I64,
        28 => DType::F64,
        30 => DType::Bf16,
        _ => return None,
    })
}

fn unsupported_name(code: u64) -> String {
    let name = match code {
        9 => "Q8_1",
        15 => "Q8_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        21 => "IQ3_S",
        22 => "IQ2_S",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        40 => "NVFP4",
        41 => "Q1_0",
        _ => return format!("number {code} of ggml"),
    };
    name.into()
}
