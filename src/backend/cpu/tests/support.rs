use std::path::{Path, PathBuf};

use crate::bundle::{Bundle, Signature};

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// At the model's own size.
pub fn signature(bundle: &Bundle, component: &str) -> Signature {
    bundle.manifest().signature(component, bundle.manifest().sample_shape).unwrap()
}
