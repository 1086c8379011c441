//! Finds a component's packed weights: in its bundle, then in the cache, or else makes them.

use anyhow::{Context, Result, bail};
use memmap2::MmapMut;

use super::pack::{self, Pack};
use super::packed::{PackBytes, PackedWeights};
use super::program::Program;
use super::program_store;
use super::target::Target;
use crate::backend::options::{DeviceOptions, Precision};
use crate::backend::threads::SharedPool;
use crate::bundle::names::PACKED;
use crate::bundle::{Component, Signature, derived, eviction};
use crate::error::{Field, message};
use crate::files;
use crate::kernels::InstructionSet;
use crate::progress::Progress;
use crate::tensor::TensorMap;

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
    if let Some(packed) = &request.component.only_packed {
        let Target { instructions, precision, .. } = request.target;
        bail!(
            "{} has no weights but its packs, and no sound one for {instructions} in {precision}; it was packed for {}, so copy it again or export it for this machine",
            request.component.folder.display(),
            packed.instructions.join(" and ")
        );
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
        derived::find(self.component, &pack.file_name, |file| {
            let mut weights = pack.accept(PackBytes::File { file, releases })?;
            let is_usable = self.checking == Checking::OnUse
                || self.pool.with(|pool| weights.check(weights.words().len(), pool)).unwrap_or(false);
            is_usable.then_some(weights)
        })
    }

    fn pack_into_cache(&self, pack: &Pack, stored: &TensorMap) -> Result<PackedWeights> {
        let locked = derived::CacheFolder::lock(self.component)?;
        let folder = &locked.path;
        // Another process may have packed it while this one waited.
        if let Some(weights) = self.find(pack) {
            return Ok(weights);
        }
        // Damaged and outdated packs go first. They may take gigabytes, and a board has no room for two of each.
        let path = folder.join(&pack.file_name);
        for entry in folder.read_dir()?.flatten() {
            if entry.path() == path || pack::is_outdated(&entry.path()) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
        eviction::make_room(pack.file_len() as u64, Some(&self.component.info.weights_hash));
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
    let folder = component.folder.join(PACKED);
    std::fs::create_dir_all(&folder).with_context(|| files::cannot_write(&folder))?;
    let mut compiled = program_store::compile_into(&folder, component, signature)?;
    let pack = Pack::lay_out(&mut compiled.program, component, target)?;
    if component.only_packed.is_some() {
        files::write_bytes(&folder.join(&pack.file_name).with_extension("json"), &pack.contents)?;
    }
    let stored = component.weights()?;
    let pool = SharedPool::new(DeviceOptions::default().thread_count());
    files::write_whole(&folder.join(&pack.file_name), |file| pack.write(&stored, &pool, file, progress))
}
