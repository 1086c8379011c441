//! Finds a bundle's program and packed weights: in the bundle, then in the cache, else makes them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::{Mmap, MmapMut};
use prost::Message;
use tract_onnx::pb::ModelProto;

use super::pack::{self, Pack};
use super::packed::PackedWeights;
use super::program::Program;
use super::target::Target;
use super::{fuse, runner};
use crate::Progress;
use crate::backend::{DeviceOptions, Precision};
use crate::bundle::onnx::Signature;
use crate::bundle::{Component, PACKED, cache, checksum, files};
use crate::kernels::{InstructionSet, Pool};

/// Raise this when the same graph compiles to another program.
const COMPILER_REVISION: u8 = 5;

fn cache_folder() -> Result<PathBuf> {
    Ok(cache::folder()?.join(PACKED))
}

/// The first file of this name that `accept` takes. A damaged or outdated one is passed over.
fn find<T>(network: &Component, name: &str, accept: impl Fn(Mmap) -> Option<T>) -> Option<T> {
    let mut folders = [network.folder.join(PACKED)].into_iter().chain(cache_folder());
    folders.find_map(|folder| accept(files::map(&folder.join(name)).ok()?))
}

fn program_name(network: &Component, signature: &Signature) -> Result<String> {
    let graph = network.graph_bytes()?;
    let key = cache::key(&[&[COMPILER_REVISION], &graph, network.hash.as_bytes(), format!("{signature:?}").as_bytes()]);
    Ok(format!("{}-{key}.program", network.role))
}

/// A program's file is the graph for tract, with the program as its doc string, and then a checksum. The graph holds
/// the weights that tract reads, so that a warm start need not check all the others to get those.
fn write_program(path: &Path, (program, graph): &(Program, ModelProto)) -> Result<()> {
    let bytes = ModelProto { doc_string: serde_json::to_string(program)?, ..graph.clone() }.encode_to_vec();
    files::write_whole(path, |file| {
        Ok(file.write_all(&bytes).and_then(|()| file.write_all(&checksum::fast(&bytes)))?)
    })
}

fn read_program(file: Mmap) -> Option<(Program, ModelProto)> {
    let mut graph = ModelProto::decode(checksum::strip(&file)?).ok()?;
    Some((serde_json::from_str(&std::mem::take(&mut graph.doc_string)).ok()?, graph))
}

fn compile(network: &Component, signature: &Signature) -> Result<(Program, ModelProto)> {
    let (mut program, graph) = fuse::compile(network.graph()?, signature)?;
    fuse::mark_sensitive_layers(&mut program, &network.weights()?);
    fuse::join_layers(&mut program);
    Ok((program, runner::with_weights(graph, network)?))
}

/// The program for this signature, and the graph that tract runs it in.
pub fn program(network: &Component, signature: &Signature) -> Result<(Program, ModelProto)> {
    let name = program_name(network, signature)?;
    if let Some(found) = find(network, &name, read_program) {
        return Ok(found);
    }
    let compiled = compile(network, signature)?;
    // Without a cache, a start only takes a little longer.
    let _ = cache_folder()
        .and_then(|folder| cache::lock(&folder).and_then(|_lock| write_program(&folder.join(name), &compiled)));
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

pub fn packed_weights(
    network: &Component,
    program: &mut Program,
    target: Target,
    options: &DeviceOptions,
    checking: Checking,
    progress: &Progress,
) -> Result<PackedWeights> {
    let pack = Pack::lay_out(program, network, target)?;
    let threads = options.thread_count();
    let releases = options.low_memory || pack.is_cheap_to_release();
    let is_intact = |weights: &mut PackedWeights| {
        checking == Checking::OnUse
            || Pool::new(threads).is_ok_and(|mut pool| weights.check(weights.words().len(), &mut pool))
    };
    let found = || {
        find(network, &pack.file_name(), |file| {
            let mut weights = pack.accept(file, releases)?;
            is_intact(&mut weights).then_some(weights)
        })
    };
    if let Some(weights) = found() {
        return Ok(weights);
    }
    // Without a pack these are needed, and a fault in them is no reason to pack in memory instead.
    let stored = network.weights()?;
    let cached = || -> Result<PackedWeights> {
        let folder = cache_folder()?;
        let _lock = cache::lock(&folder)?;
        // Another process may have packed it while this one waited.
        if let Some(weights) = found() {
            return Ok(weights);
        }
        // They may take gigabytes, and a board has no room for two of each.
        let path = folder.join(pack.file_name());
        let others = folder.read_dir()?.flatten().map(|entry| entry.path());
        others
            .filter(|other| *other == path || pack::is_outdated(other))
            .for_each(|path| _ = std::fs::remove_file(path));
        files::write_whole(&path, |file| pack.write(&stored, threads, file, progress))?;
        found().with_context(|| format!("{} does not read back as it was written", path.display()))
    };
    cached().or_else(|reason| {
        progress.check()?;
        let megabytes = pack.file_len() / 1_000_000;
        let mut memory = MmapMut::map_anon(pack.file_len()).with_context(|| format!("there is no room for {megabytes} MB of weights"))?;
        pack.write(&stored, threads, &mut &mut memory[..], progress)?;
        progress.note(&format!("{reason}. The weights are packed in {megabytes} MB of memory instead; `fewstep export --pack` stores them in the bundle"));
        pack.accept(memory.make_read_only()?, false).context("the weights were packed wrongly")
    })
}

/// Stores in the bundle all that a CPU with `instructions` needs to start without a cache.
pub fn pack_into_bundle(
    network: &Component,
    signature: &Signature,
    (instructions, precision): (InstructionSet, Precision),
    progress: &Progress,
) -> Result<()> {
    let target = Target::new(instructions, precision)?;
    let (folder, threads) = (network.folder.join(PACKED), DeviceOptions::default().thread_count());
    let mut compiled = compile(network, signature)?;
    std::fs::create_dir_all(&folder).with_context(|| files::cannot_write(&folder))?;
    write_program(&folder.join(program_name(network, signature)?), &compiled)?;
    let pack = Pack::lay_out(&mut compiled.0, network, target)?;
    files::write_whole(&folder.join(pack.file_name()), |file| pack.write(&network.weights()?, threads, file, progress))
}
