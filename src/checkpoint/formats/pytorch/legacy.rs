//! The form that PyTorch wrote before 1.6. Five pickles follow each other: a magic number, a version, facts about the
//! machine, the object, and its storages' keys. Then comes each storage's length and its little-endian values.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::objects::{Pickle, Saved, Storage, Value};
use super::unpickler::{PROTO, unpickle};
use crate::checkpoint::formats::cursor::Cursor;
use crate::checkpoint::formats::header::{LONGEST_KEY, damaged};
use crate::files::MappedFile;

const MAGIC_NUMBER: &[u8] = b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

/// Any pickle of protocol 2 or later. A safetensors file may start with the same byte, as part of its header's length,
/// but then the top half of that length is zero and a brace follows.
pub fn recognises(bytes: &[u8]) -> bool {
    bytes.first() == Some(&PROTO) && bytes.get(4..9) != Some(b"\0\0\0\0{")
}

pub fn read(file: &MappedFile) -> Result<Saved<'_>> {
    let mut cursor = Cursor::new(file);
    ensure!(
        matches!(unpickle(&mut cursor)?.root, Value::LongInt(MAGIC_NUMBER)),
        "it is a pickle that torch.save did not write; save its tensors with torch.save, or as safetensors"
    );
    let _version = unpickle(&mut cursor)?.root;
    let _machine = unpickle(&mut cursor)?.root;
    let pickle = unpickle(&mut cursor)?;
    let order = storage_order(&pickle, &unpickle(&mut cursor)?)
        .ok_or_else(|| damaged("its list of storages does not match its tensors"))?;

    let mut storages = HashMap::new();
    file.without_read_ahead(|| {
        for storage in order {
            let len = cursor.unsigned(8)?;
            let start = cursor.position();
            cursor.take(len.saturating_mul(storage.element.size as u64))?;
            storages.insert(storage.key.into(), start..cursor.position());
        }
        anyhow::Ok(())
    })?;
    Ok(Saved { pickle, storages })
}

/// The storages as they follow each other in the file. Only the object's own pickle says how wide their values are.
fn storage_order<'a>(pickle: &Pickle<'a>, keys: &Pickle) -> Option<Vec<Storage<'a>>> {
    let mut unlisted: HashMap<&str, Storage> =
        pickle.objects.storages.iter().map(|&storage| (storage.key, storage)).collect();
    let keys = keys.objects.sequence(keys.root)?;
    keys.iter().map(|key| unlisted.remove(key.text().filter(|key| key.len() <= LONGEST_KEY)?)).collect()
}
