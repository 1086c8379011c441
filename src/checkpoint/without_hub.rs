//! What a name on the hub gets in a build without network code.

use std::path::PathBuf;

use anyhow::{Result, anyhow};

use super::hub_name::HubName;
use super::lookup::Checkpoint;
use crate::error::{Field, message};
use crate::progress::Progress;

fn no_network(name: &HubName) -> anyhow::Error {
    anyhow!(message!(
        "{name} is not a file or folder here, and this fewstep was built without the `download` feature; export the model elsewhere and pass its folder to ",
        Field::Model
    ))
}

pub fn fetch(name: &HubName, _: &Progress, _: &dyn Fn(&Checkpoint) -> Result<()>) -> Result<Checkpoint> {
    Err(no_network(name))
}

pub fn is_cached(_: &HubName, _: &dyn Fn(&Checkpoint) -> Result<()>) -> bool {
    false
}

pub fn fetch_file(name: &HubName, _: &str, _: &Progress) -> Result<PathBuf> {
    Err(no_network(name))
}

pub fn is_file_cached(_: &HubName, _: &str) -> bool {
    false
}
