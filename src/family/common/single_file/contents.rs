//! The words for a file that is given in the wrong place, or with the wrong model.

use crate::checkpoint::{TensorFile, adapter, contents};
use crate::error::{Field, Message, message};

/// The usual name of the models whose U-Net has such conditioning.
pub fn kind_of_context(width: usize, has_pooled: bool) -> &'static str {
    match width {
        _ if has_pooled => "SDXL",
        768 => "Stable Diffusion 1",
        1024 => "Stable Diffusion 2",
        _ => "a U-Net of another shape",
    }
}

/// Says what the file is and where it belongs, when `wanted` was asked for.
pub fn misplaced(file: &TensorFile, wanted: &str) -> Message {
    if let Some(kind) = adapter::describe(file) {
        return contents::belongs_beside_model(file, &kind, wanted, Field::Lora);
    }
    contents::explain(file, wanted).unwrap_or_else(|| {
        let path = file.path().display();
        let count = file.keys().count();
        let example = file.keys().next().map_or(String::new(), |key| format!(", such as `{key}`,"));
        message!(
            "{path} has {count} tensors{example} of a kind that is not known, and is not {wanted} of Stable Diffusion 1, 2 or XL; tools/export.py exports a network of your own"
        )
    })
}
