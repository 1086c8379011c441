//! Finds a bundle's program and packed weights: in the bundle, then in the cache, else makes them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use memmap2::{Mmap, MmapMut};
use prost::Message;
use tract_onnx::pb::ModelProto;

use super::fuse;
use super::pack::{self, Pack, PackedWeights};
use super::program::Program;
use super::target::Target;
use crate::Progress;
use crate::backend::{DeviceOptions, Precision};
use crate::bundle::onnx::Signature;
use crate::bundle::{Component, PACKED, cache, files};
use crate::kernels::InstructionSet;

/// Raise this when the same graph compiles to another program.
const COMPILER_REVISION: u8 = 3;

fn cache_folder() -> Result<PathBuf> {
    Ok(cache::folder()?.join(PACKED))
}

/// The first file of this name that `accept` takes. A damaged or outdated one is passed over.
fn find<T>(network: &Component, name: &str, accept: impl Fn(Mmap) -> Option<T>) -> Option<T> {
    let mut folders = [network.folder.join(PACKED)].into_iter().chain(cache_folder());
    folders.find_map(|folder| accept(files::map(&folder.join(name)).ok()?))
}

fn program_name(network: &Component, signature: &Signature) -> Result<String> {
    let key = cache::key(&[&[COMPILER_REVISION], &network.graph_bytes()?, format!("{signature:?}").as_bytes()]);
    Ok(format!("{}-{key}.program", network.role))
}

/// A program's file is the graph for tract, with the program as its doc string, and then a checksum.
fn write_program(path: &Path, (program, graph): &(Program, ModelProto)) -> Result<()> {
    let bytes = ModelProto { doc_string: serde_json::to_string(program)?, ..graph.clone() }.encode_to_vec();
    files::write_whole(path, |file| Ok(file.write_all(&[&bytes[..], blake3::hash(&bytes).as_bytes()].concat())?))
}

fn read_program(file: Mmap) -> Option<(Program, ModelProto)> {
    let (bytes, checksum) = file.split_last_chunk()?;
    let mut graph = ModelProto::decode(bytes).ok().filter(|_| blake3::hash(bytes) == *checksum)?;
    Some((serde_json::from_str(&std::mem::take(&mut graph.doc_string)).ok()?, graph))
}

fn compile(network: &Component, signature: &Signature) -> Result<(Program, ModelProto)> {
    let mut compiled = fuse::compile(network.graph()?, signature)?;
    fuse::join_layers(&mut compiled.0);
    Ok(compiled)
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

pub fn packed_weights(
    network: &Component,
    program: &mut Program,
    (target, threads): (Target, usize),
    progress: &Progress,
) -> Result<PackedWeights> {
    let pack = Pack::lay_out(program, network, target)?;
    let found = || find(network, &pack.file_name(), |file| pack.accept(file));
    let cached = || -> Result<PackedWeights> {
        let folder = cache_folder()?;
        let _lock = cache::lock(&folder)?;
        // Another process may have packed it while this one waited.
        if found().is_none() {
            // They may take gigabytes, and a board has no room for two of each.
            let stored = folder.read_dir()?.flatten().map(|entry| entry.path());
            stored.filter(|path| pack::is_outdated(path)).for_each(|path| _ = std::fs::remove_file(path));
            files::write_whole(&folder.join(pack.file_name()), |file| pack.write(network, threads, file, progress))?;
        }
        found().context("the packed weights vanished")
    };
    found().map_or_else(cached, Ok).or_else(|reason| {
        progress.check()?;
        let megabytes = pack.file_len() / 1_000_000;
        let mut memory = MmapMut::map_anon(pack.file_len()).with_context(|| format!("there is no room for {megabytes} MB of weights"))?;
        pack.write(network, threads, &mut &mut memory[..], progress)?;
        progress.note(&format!("{reason}. The weights are packed in {megabytes} MB of memory instead; `fewstep export --pack` stores them in the bundle"));
        Ok(PackedWeights { file: memory.make_read_only()?, is_stored: false })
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
    files::write_whole(&folder.join(pack.file_name()), |file| pack.write(network, threads, file, progress))
}
