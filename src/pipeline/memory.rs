//! Whether a model fits in the memory that this process may use.

use std::path::Path;

use crate::backend::{Backend, DeviceOptions, Precision};
use crate::bundle::Manifest;
use crate::error::{Field, message};
use crate::progress::Progress;

/// What Stable Diffusion's decoder holds for each pixel. U-Nets on pixels need about as much.
const BYTES_FOR_A_PIXEL: u64 = 2200;

/// Says so if the model would not fit.
pub fn is_short(manifest: &Manifest, sample_shape: [usize; 3], options: &DeviceOptions, progress: &Progress) -> bool {
    let [_, height, width] = manifest.image_shape(sample_shape);
    let bytes_for_a_weight = match options.precision {
        Precision::F32 => 4.0,
        Precision::Int8 => 1.0,
        _ => 2.0,
    };
    // A large model has other networks beside its denoiser. A small one's pack has Winograd's points, and ONNX Runtime
    // keeps the other networks in `f32`, in memory that a Jetson shares with its GPU.
    let growth = if manifest.is_large() && options.backend == Backend::Cpu { 1.25 } else { 2.0 };
    let weights = (manifest.parameters as f64 * bytes_for_a_weight * growth) as u64;
    let needed = weights.saturating_add(BYTES_FOR_A_PIXEL * (height * width) as u64);
    // A system that does not tell its memory is taken to have enough.
    let Ok(mut system) = sysinfo::System::new() else { return false };
    system.refresh_memory();
    let free = system.available_memory().min(cgroup_room(Path::new("/")).unwrap_or(u64::MAX));
    let is_short = needed > free;
    if is_short {
        let needed_mb = needed / 1_000_000;
        let free_mb = free / 1_000_000;
        progress.note(message!(
            "this needs about {needed_mb} MB and {free_mb} MB are free, so ",
            Field::LowMemory,
            " is on"
        ));
    }
    is_short
}

/// Where a version of Linux's control groups keeps its memory figures.
struct Hierarchy {
    mount: &'static str,
    limits: &'static [&'static str],
    /// The line of `memory.stat` that counts what cannot be reclaimed.
    anonymous: &'static str,
}

const V1: Hierarchy =
    Hierarchy { mount: "sys/fs/cgroup/memory", limits: &["memory.limit_in_bytes"], anonymous: "total_rss " };
const V2: Hierarchy = Hierarchy { mount: "sys/fs/cgroup", limits: &["memory.max", "memory.high"], anonymous: "anon " };

/// The bytes left under the tightest limit on this process's control group and those above it, such as systemd's
/// `MemoryMax=`. sysinfo's own figures leave out `memory.high`.
fn cgroup_room(root: &Path) -> Option<u64> {
    let memberships = std::fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let room = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let hierarchy = match controllers {
            "" => V2,
            _ => controllers.split(',').any(|controller| controller == "memory").then_some(V1)?,
        };
        // In a container the mount may be the group itself, and then only the empty path exists.
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| hierarchy.room(&root.join(hierarchy.mount).join(group))).min()
    };
    memberships.lines().filter_map(room).min()
}

impl Hierarchy {
    fn room(&self, group: &Path) -> Option<u64> {
        let read = |name: &str| std::fs::read_to_string(group.join(name)).ok();
        // No limit is written as `max`.
        let limit: u64 = self.limits.iter().filter_map(|name| read(name)?.trim().parse().ok()).min()?;
        let statistics = read("memory.stat").unwrap_or_default();
        let used = statistics.lines().find_map(|line| line.strip_prefix(self.anonymous)?.parse().ok());
        Some(limit.saturating_sub(used.unwrap_or(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        cgroup_room(root.path())
    }

    #[test]
    fn the_tightest_limit_above_a_service_counts() {
        let service = [
            ("proc/self/cgroup", "0::/system.slice/frame.service\n"),
            ("sys/fs/cgroup/system.slice/frame.service/memory.max", "900\n"),
            ("sys/fs/cgroup/system.slice/frame.service/memory.high", "max\n"),
            ("sys/fs/cgroup/system.slice/frame.service/memory.stat", "anon_thp 7\nanon 100\nfile 700\n"),
        ];
        assert_eq!(room(&service), Some(800));
        assert_eq!(room(&[&service[..], &[("sys/fs/cgroup/system.slice/memory.high", "500\n")]].concat()), Some(500));
        assert_eq!(room(&service[..1]), None);
    }

    #[test]
    fn a_version_1_container_sees_its_group_at_the_mount() {
        let container = [
            ("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "600\n"),
            ("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 50\n"),
        ];
        assert_eq!(room(&container), Some(550));
    }
}
