//! Programs and packs are stored under keys that hold `COMPILER_REVISION` and `LAYOUT_VERSION`. If either changed and
//! its key did not, users would go on running stale files. These snapshots are the same on every CPU.
//!
//! After a change, raise the revision and run `UPDATE_SNAPSHOTS=1 cargo test --release snapshot`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::support::{fixture, signature};
use crate::backend::cpu::compile::{COMPILER_REVISION, Compiled, compile_for_inference};
use crate::backend::cpu::pack::{LAYOUT_VERSION, Pack};
use crate::backend::cpu::target::Target;
use crate::backend::options::Precision;
use crate::backend::threads::SharedPool;
use crate::bundle::{Bundle, BundleWriter, Component, Storage};
use crate::kernels::{Engine, InstructionSet};
use crate::progress::Progress;

const fn fast(instructions: InstructionSet, precision: Precision) -> Target {
    Target { instructions, precision, least_lean_weights: usize::MAX }
}

const fn lean(instructions: InstructionSet, precision: Precision) -> Target {
    Target { instructions, precision, least_lean_weights: 0 }
}

/// Between them they have every encoding, every panel width and every storage of unquantised weights.
const TARGETS: [Target; 8] = [
    fast(InstructionSet::Neon, Precision::F32),
    fast(InstructionSet::NeonFp16, Precision::Half),
    fast(InstructionSet::NeonFp16, Precision::Int8),
    fast(InstructionSet::Avx2, Precision::Half),
    fast(InstructionSet::Avx512Vnni, Precision::Int8),
    lean(InstructionSet::Neon, Precision::Half),
    lean(InstructionSet::Avx2, Precision::F32),
    lean(InstructionSet::Avx512Vnni, Precision::Int8),
];

#[derive(Clone, PartialEq)]
struct Snapshot {
    compiler_revision: u8,
    layout_version: u8,
    /// The hash of each pack, by its target and its file's name.
    packs: BTreeMap<String, String>,
    /// The hash of the serialised program, and a listing of it.
    program: String,
}

fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].into()
}

/// tract's nodes are listed without their constants, which tract may compute a little differently on each CPU.
fn listing(Compiled { program, model }: &Compiled) -> Result<String> {
    let mut text = format!("program {}\n", hash(&serde_json::to_vec(program)?));
    for step in &program.steps {
        text += &format!("{} = {} {:?}, {:?}\n", step.output, step.op.describe(), step.op.inputs(), step.dependence);
    }
    let nodes = model.graph.iter().flat_map(|graph| &graph.node);
    let wiring: Vec<_> = nodes.clone().map(|node| [&node.input, &node.output]).collect();
    let op_types: Vec<&str> = nodes.map(|node| node.op_type.as_str()).collect();
    Ok(format!("{text}tract {} {}\n", hash(&serde_json::to_vec(&wiring)?), op_types.join(" ")))
}

impl Snapshot {
    fn take(bundle: &Bundle, component: &Component) -> Result<Self> {
        let compiled = compile_for_inference(component, &signature(bundle, &component.name), None)?.compiled;
        let serialised = serde_json::to_vec(&compiled.program)?;
        let pool = SharedPool::new(2);
        let mut packs = BTreeMap::new();
        for target in TARGETS {
            let mut program = serde_json::from_slice(&serialised)?;
            let mut pack = Pack::lay_out(&mut program, component, target)?;
            // Only this engine runs, and so rounds alike, on every CPU.
            pack.engine = Engine::new(InstructionSet::Portable, false, 0).context("no portable engine")?;
            let mut bytes = Vec::new();
            pack.write(&component.weights()?, &pool, &mut bytes, &Progress::default())?;
            packs.insert(format!("{} {} {}", target.instructions, target.precision, pack.file_name), hash(&bytes));
        }
        let program = listing(&compiled)?;
        Ok(Self { compiler_revision: COMPILER_REVISION, layout_version: LAYOUT_VERSION, packs, program })
    }

    fn to_text(&self) -> String {
        let Self { compiler_revision, layout_version, packs, program } = self;
        let packs: String = packs.iter().map(|(name, hash)| format!("{name} {hash}\n")).collect();
        format!("COMPILER_REVISION {compiler_revision}\nLAYOUT_VERSION {layout_version}\n{packs}\n{program}")
    }

    fn parse(text: &str) -> Option<Self> {
        let (head, program) = text.split_once("\n\n")?;
        let mut lines = head.lines();
        let compiler_revision = lines.next()?.strip_prefix("COMPILER_REVISION ")?.parse().ok()?;
        let layout_version = lines.next()?.strip_prefix("LAYOUT_VERSION ")?.parse().ok()?;
        let packs = lines.map(|line| line.rsplit_once(' ').map(|(name, hash)| (name.into(), hash.into())));
        Some(Self { compiler_revision, layout_version, packs: packs.collect::<Option<_>>()?, program: program.into() })
    }

    /// Fails unless the revisions account for every difference from `old`.
    fn may_replace(&self, old: &Self) -> Result<()> {
        ensure!(
            self.compiler_revision >= old.compiler_revision && self.layout_version >= old.layout_version,
            "a revision was lowered"
        );
        let has_new_program = self.program != old.program;
        ensure!(
            !has_new_program || self.compiler_revision > old.compiler_revision,
            "the program has changed; raise COMPILER_REVISION"
        );
        // A new program may read other weights, and its packs then have other keys anyway.
        let reuses_key = self.packs.iter().any(|(name, hash)| old.packs.get(name).is_some_and(|old| old != hash));
        ensure!(
            self.packs == old.packs || self.layout_version > old.layout_version || has_new_program && !reuses_key,
            "the packs have changed; raise LAYOUT_VERSION"
        );
        Ok(())
    }

    fn compare_or_update(&self, path: &Path) -> Result<()> {
        let updates = std::env::var_os("UPDATE_SNAPSHOTS").is_some();
        if path.exists() || !updates {
            let text = std::fs::read_to_string(path)?.replace("\r\n", "\n");
            let old = Self::parse(&text).context("it is not a snapshot")?;
            if *self == old {
                return Ok(());
            }
            self.may_replace(&old)?;
            ensure!(updates, "it is out of date; run this test with UPDATE_SNAPSHOTS=1");
        }
        Ok(std::fs::write(path, self.to_text())?)
    }
}

/// A bundle whose denoiser has the outliers that make layers keep more bits.
fn with_outliers(base: &Bundle, folder: &Path) -> Result<Bundle> {
    let writer = BundleWriter::new(&folder.join("outliers"), Storage::Copy)?;
    let denoiser = base.denoiser();
    let mut graph = denoiser.graph()?;
    let mut component = writer.component(&denoiser.name)?;
    component.add_all(&mut graph, &denoiser.weights()?, |name, tensor| {
        let mut values = tensor.values().to_vec();
        if name == "conv_norm_out.bias" {
            values[0] = 1e4;
        } else if name.ends_with("to_q.weight") {
            values.iter_mut().for_each(|value| *value *= 1024.0);
        }
        Ok(Some(values.into()))
    })?;
    let mut manifest = base.manifest().clone();
    manifest.set_component(component.finish(graph, denoiser.info.ports.clone())?);
    writer.keep_rest(base, &manifest)?;
    writer.write_manifest(manifest)?;
    writer.finish()
}

#[test]
fn programs_and_packs_match_their_snapshots() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/backend/cpu/tests/snapshots");
    let compare = |name: &str, bundle: &Bundle, component: &Component| {
        let path = folder.join(format!("{name}-{}.txt", component.name));
        let snapshot = Snapshot::take(bundle, component)?;
        snapshot.compare_or_update(&path).with_context(|| format!("{}\n{}", path.display(), snapshot.to_text()))
    };
    for name in ["bundle-v1", "bundle-v2"] {
        let bundle = Bundle::open(&fixture(name))?;
        bundle.components().try_for_each(|component| compare(name, &bundle, component))?;
    }
    let scratch = tempfile::tempdir()?;
    let uneven = with_outliers(&Bundle::open(&fixture("bundle-v1"))?, scratch.path())?;
    compare("outliers", &uneven, uneven.denoiser())
}

#[test]
fn a_snapshot_is_replaced_only_with_the_matching_revision() {
    let packs = |name: &str, hash: &str| BTreeMap::from([(name.to_owned(), hash.to_owned())]);
    let old = Snapshot { compiler_revision: 1, layout_version: 1, packs: packs("a", "1"), program: "old".into() };
    let is_accepted = |new: Snapshot| new.may_replace(&old).is_ok();

    let recompiled = Snapshot { program: "new".into(), ..old.clone() };
    assert!(!is_accepted(recompiled.clone()));
    assert!(!is_accepted(Snapshot { layout_version: 2, ..recompiled.clone() }));
    assert!(is_accepted(Snapshot { compiler_revision: 2, ..recompiled.clone() }));
    assert!(is_accepted(Snapshot { compiler_revision: 2, packs: packs("b", "2"), ..recompiled.clone() }));
    assert!(!is_accepted(Snapshot { compiler_revision: 2, packs: packs("a", "2"), ..recompiled }));

    let repacked = Snapshot { packs: packs("b", "2"), ..old.clone() };
    assert!(!is_accepted(repacked.clone()));
    assert!(!is_accepted(Snapshot { compiler_revision: 2, ..repacked.clone() }));
    assert!(is_accepted(Snapshot { layout_version: 2, ..repacked }));
    assert!(!is_accepted(Snapshot { compiler_revision: 0, ..old.clone() }));
}
