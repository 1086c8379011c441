//! What a hub id gets in a build without network code.

use anyhow::{Result, bail};

use super::lookup::Checkpoint;
use crate::error::{Field, message};
use crate::progress::Progress;

pub fn fetch(id: &str, _: &Progress, _: &dyn Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
    bail!(message!(
        "{id} is not a file or folder here, and this fewstep was built without the `download` feature; export the model elsewhere and pass its folder to ",
        Field::Model
    ))
}

pub fn is_cached(_: &str, _: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
    false
}
