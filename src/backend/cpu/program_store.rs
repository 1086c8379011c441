//! Finds a component's program: in its bundle, then in the cache, or else compiles it.

use std::path::Path;

use anyhow::Result;
use prost::Message;
use tract_onnx::pb::{GraphProto, ModelProto};

use super::compile::{COMPILER_REVISION, Compiled, Findings, ForInference, compile_for_inference};
use crate::bundle::{Component, Signature, cache, derived};
use crate::files::{self, MappedFile, checksum};

/// Raise it when the same weights give other findings. A bundle that has only packs cannot make its own again, so the old
/// ones must then still be read.
const FINDINGS_VERSION: u8 = 1;

/// The names of the two files that compiling leaves.
struct Names {
    program: String,
    findings: String,
}

impl Names {
    fn new(component: &Component, signature: &Signature) -> Result<Self> {
        let graph_key =
            cache::key(&[&[FINDINGS_VERSION], &component.graph_bytes()?, component.info.weights_hash.as_bytes()]);
        let program_key = cache::key(&[
            &[COMPILER_REVISION, component.only_packed.is_some().into()],
            graph_key.as_bytes(),
            format!("{signature:?}").as_bytes(),
        ]);
        Ok(Self {
            program: derived::name(component, &format!("{program_key}.program")),
            findings: derived::name(component, &format!("{graph_key}.findings")),
        })
    }
}

pub fn program(component: &Component, signature: &Signature) -> Result<Compiled> {
    let names = Names::new(component, signature)?;
    if let Some(found) = derived::find(component, &names.program, read_program) {
        return Ok(found);
    }
    let known = derived::find(component, &names.findings, read_findings);
    let made = compile_for_inference(component, signature, known)?;
    let store = || -> Result<()> {
        let folder = derived::CacheFolder::lock(component)?;
        write_both(&folder.path, &names, &made)
    };
    // Without a cache, a start only takes a little longer.
    let _ = store();
    Ok(made.compiled)
}

/// Compiles a program, and stores it in `folder` with all that is needed to compile one for another size.
pub fn compile_into(folder: &Path, component: &Component, signature: &Signature) -> Result<Compiled> {
    let made = compile_for_inference(component, signature, None)?;
    write_both(folder, &Names::new(component, signature)?, &made)?;
    Ok(made.compiled)
}

fn write_both(folder: &Path, names: &Names, made: &ForInference) -> Result<()> {
    if let Some(findings) = &made.new_findings {
        let graph = GraphProto { initializer: findings.stock_weights.clone(), ..Default::default() };
        write(&folder.join(&names.findings), ModelProto { graph: Some(graph), ..Default::default() }, findings)?;
    }
    write(&folder.join(&names.program), made.compiled.model.clone(), &made.compiled.program)
}

/// Either file is an ONNX graph with JSON as its doc string, and then a checksum. The graph holds the weights that tract
/// reads, so that a warm start need not check all the others to get those.
fn write(path: &Path, model: ModelProto, description: &impl serde::Serialize) -> Result<()> {
    let mut bytes = ModelProto { doc_string: serde_json::to_string(description)?, ..model }.encode_to_vec();
    bytes.extend(checksum::fast(&bytes));
    files::write_bytes(path, bytes)
}

fn read(file: &MappedFile) -> Option<ModelProto> {
    ModelProto::decode(checksum::strip(file)?).ok()
}

fn read_program(file: MappedFile) -> Option<Compiled> {
    let mut model = read(&file)?;
    let program = serde_json::from_str(&std::mem::take(&mut model.doc_string)).ok()?;
    Some(Compiled { program, model })
}

fn read_findings(file: MappedFile) -> Option<Findings> {
    let model = read(&file)?;
    let mut findings: Findings = serde_json::from_str(&model.doc_string).ok()?;
    findings.stock_weights = model.graph?.initializer;
    Some(findings)
}
