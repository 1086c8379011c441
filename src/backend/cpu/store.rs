//! Finds a component's program and packed weights: in its bundle, then in the cache, or else makes them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::MmapMut;
use prost::Message;
use tract_onnx::pb::ModelProto;

use super::compile::{COMPILER_REVISION, Compiled, compile_for_inference};
use super::pack::{self, Pack};
use super::packed::{PackBytes, PackedWeights};
use super::program::Program;
use super::target::Target;
use crate::backend::options::{DeviceOptions, Precision};
use crate::backend::threads::SharedPool;
use crate::bundle::names::PACKED;
use crate::bundle::{Component, Signature, cache};
use crate::error::{Field, message};
use crate::files::{self, MappedFile, checksum};
use crate::kernels::InstructionSet;
use crate::progress::Progress;
use crate::tensor::TensorMap;

fn cache_folder() -> Result<PathBuf> {
    Ok(cache::folder()?.join(PACKED))
}

/// The first file of this name that `accept` takes. A damaged or outdated one is passed over.
fn find<T>(component: &Component, name: &str, accept: impl Fn(MappedFile) -> Option<T>) -> Option<T> {
    let mut folders = [component.folder.join(PACKED)].into_iter().chain(cache_folder());
    folders.find_map(|folder| accept(files::map(&folder.join(name)).ok()?))
}

fn program_name(component: &Component, signature: &Signature) -> Result<String> {
    let graph = component.graph_bytes()?;
    let signature = format!("{signature:?}");
    let key = cache::key(&[&[COMPILER_REVISION], &graph, component.info.weights_hash.as_bytes(), signature.as_bytes()]);
    Ok(format!("{}-{key}.program", component.name))
}

/// A program's file is the graph for tract, with the program as its doc string, and then a checksum. The graph holds
/// the weights that tract reads, so that a warm start need not check all the others to get those.
fn write_program(path: &Path, compiled: &Compiled) -> Result<()> {
    let model = ModelProto { doc_string: serde_json::to_string(&compiled.program)?, ..compiled.model.clone() };
    let mut bytes = model.encode_to_vec();
    bytes.extend(checksum::fast(&bytes));
    files::write_bytes(path, bytes)
}

fn read_program(file: MappedFile) -> Option<Compiled> {
    let mut model = ModelProto::decode(checksum::strip(&file)?).ok()?;
    let program = serde_json::from_str(&std::mem::take(&mut model.doc_string)).ok()?;
    Some(Compiled { program, model })
}

pub fn program(component: &Component, signature: &Signature) -> Result<Compiled> {
    let name = program_name(component, signature)?;
    if let Some(found) = find(component, &name, read_program) {
        return Ok(found);
    }
    let compiled = compile_for_inference(component, signature)?;
    let store = || -> Result<()> {
        let folder = cache_folder()?;
        let _lock = cache::lock(&folder)?;
        write_program(&folder.join(name), &compiled)
    };
    // Without a cache, a start only takes a little longer.
    let _ = store();
    Ok(compiled)
}

/// When a pack's contents are checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Checking {
    /// By the first evaluation.
    OnUse,
    /// At once, so that a damaged pack is passed over, and made again in the cache.
    Now,
}

pub struct PackRequest<'a> {
    pub component: &'a Component,
    pub target: Target,
    pub low_memory: bool,
    pub checking: Checking,
    pub pool: &'a SharedPool,
    pub progress: &'a Progress,
}

/// Specialises `program` for the target, and returns the weights that it then reads.
pub fn packed_weights(request: &PackRequest, program: &mut Program) -> Result<PackedWeights> {
    let pack = Pack::lay_out(program, request.component, request.target)?;
    if let Some(weights) = request.find(&pack) {
        return Ok(weights);
    }
    // A fault in these is no reason to pack in memory instead.
    let stored = request.component.weights()?;
    request.pack_into_cache(&pack, &stored).or_else(|reason| {
        request.progress.check()?;
        request.pack_into_memory(&pack, &stored, &reason)
    })
}

impl PackRequest<'_> {
    fn find(&self, pack: &Pack) -> Option<PackedWeights> {
        let releases = self.low_memory || pack.is_cheap_to_release();
        find(self.component, &pack.file_name(), |file| {
            let mut weights = pack.accept(PackBytes::File { file, releases })?;
            let is_usable = self.checking == Checking::OnUse
                || self.pool.with(|pool| weights.check(weights.words().len(), pool)).unwrap_or(false);
            is_usable.then_some(weights)
        })
    }

    fn pack_into_cache(&self, pack: &Pack, stored: &TensorMap) -> Result<PackedWeights> {
        let folder = cache_folder()?;
        let _lock = cache::lock(&folder)?;
        // Another process may have packed it while this one waited.
        if let Some(weights) = self.find(pack) {
            return Ok(weights);
        }
        // Damaged and outdated packs go first. They may take gigabytes, and a board has no room for two of each.
        let path = folder.join(pack.file_name());
        for entry in folder.read_dir()?.flatten() {
            if entry.path() == path || pack::is_outdated(&entry.path()) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        files::write_whole(&path, |file| pack.write(stored, self.pool, file, self.progress))?;
        self.find(pack).with_context(|| format!("{} does not read back as it was written", path.display()))
    }

    /// `reason` says why the cache could not take it.
    fn pack_into_memory(&self, pack: &Pack, stored: &TensorMap, reason: &anyhow::Error) -> Result<PackedWeights> {
        let megabytes = pack.file_len() / 1_000_000;
        let mut memory = MmapMut::map_anon(pack.file_len())
            .with_context(|| format!("there is no room for {megabytes} MB of weights"))?;
        pack.write(stored, self.pool, &mut &mut memory[..], self.progress)?;
        self.progress.note(message!(
            "{reason}. The weights are packed in {megabytes} MB of memory instead; ",
            Field::ExportPack,
            " stores them in the bundle"
        ));
        pack.accept(PackBytes::Memory(memory.make_read_only()?)).context("the weights were packed wrongly")
    }
}

/// Stores in the bundle all that a CPU with `instructions` needs to start without a cache.
pub fn pack_into_bundle(
    component: &Component,
    signature: &Signature,
    instructions: InstructionSet,
    precision: Precision,
    progress: &Progress,
) -> Result<()> {
    let target = Target::new(instructions, precision, component);
    let mut compiled = compile_for_inference(component, signature)?;
    let folder = component.folder.join(PACKED);
    std::fs::create_dir_all(&folder).with_context(|| files::cannot_write(&folder))?;
    write_program(&folder.join(program_name(component, signature)?), &compiled)?;
    let pack = Pack::lay_out(&mut compiled.program, component, target)?;
    let stored = component.weights()?;
    let pool = SharedPool::new(DeviceOptions::default().thread_count());
    files::write_whole(&folder.join(pack.file_name()), |file| pack.write(&stored, &pool, file, progress))
}
