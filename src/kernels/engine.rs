//! Choosing the instructions at run time.

use strum::{Display, EnumMessage, IntoStaticStr, VariantArray};

use super::layout::{Encoding, Layout};

/// A family of CPU instructions that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum InstructionSet {
    /// Plain code for any CPU.
    Portable,
    /// x86-64 with AVX2 and FMA.
    Avx2,
    /// AVX2 with the 256-bit dot products (Intel Core since the 12th generation).
    Avx2Vnni,
    /// x86-64 with AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with dot products (AMD Zen 4, Intel Xeon since Cascade Lake).
    Avx512Vnni,
    /// Any aarch64 CPU (Raspberry Pi 4, Jetson Nano).
    Neon,
    /// aarch64 with fp16 arithmetic and dot products (Raspberry Pi 5, Jetson Orin).
    NeonFp16,
}

impl InstructionSet {
    /// The sets that this CPU runs, slowest first.
    pub fn available() -> Vec<Self> {
        Self::VARIANTS.iter().copied().filter(|set| set.is_available()).collect()
    }

    /// The fastest set that this CPU runs.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Portable)
    }

    fn is_available(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => has!("avx2") && has!("fma"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2Vnni => Self::Avx2.is_available() && has!("avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => Self::Avx512.is_available() && has!("avx512vnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => true,
            #[cfg(target_arch = "aarch64")]
            Self::NeonFp16 => {
                std::arch::is_aarch64_feature_detected!("fp16") && std::arch::is_aarch64_feature_detected!("dotprod")
            }
            _ => false,
        }
    }

    pub(crate) fn has_int8(self) -> bool {
        matches!(self, Self::Avx2Vnni | Self::Avx512Vnni | Self::NeonFp16)
    }

    /// How weights are stored for this set, or `None` for `half` without fast 16-bit arithmetic.
    pub(crate) fn layout(self, half: bool) -> Option<Layout> {
        let (encoding, panel) = match (self, half) {
            (Self::Portable | Self::Neon, true) => return None,
            (Self::Portable | Self::Neon | Self::NeonFp16, false) => (Encoding::F32, 8),
            (Self::NeonFp16, true) => (Encoding::F16, 16),
            (Self::Avx2 | Self::Avx2Vnni, false) => (Encoding::F32, 16),
            (Self::Avx2 | Self::Avx2Vnni, true) => (Encoding::I16, 16),
            (Self::Avx512 | Self::Avx512Vnni, false) => (Encoding::F32, 32),
            (Self::Avx512 | Self::Avx512Vnni, true) => (Encoding::I16, 32),
        };
        Some(Layout { encoding, panel })
    }
}

/// An instruction set that this CPU is known to run, at one precision.
///
/// Unsafe code relies on that knowledge, so every constructor takes only a set that is available.
#[derive(Clone, Copy, Debug)]
pub struct Engine {
    instructions: InstructionSet,
    layout: Layout,
    cache_bytes: usize,
}

impl Engine {
    /// `None` if this CPU lacks the set, or the set lacks the precision. Blocks of work are sized
    /// for a cache of `cache_bytes` for each thread.
    pub fn new(instructions: InstructionSet, half: bool, cache_bytes: usize) -> Option<Self> {
        let layout = instructions.layout(half)?;
        instructions.is_available().then_some(Self { instructions, layout, cache_bytes })
    }

    /// The fastest engine that can pack weights in `layout`, which may be another CPU's.
    pub fn for_packing(layout: Layout) -> Self {
        let half = layout.encoding.is_scaled();
        let native = InstructionSet::available().into_iter().rev().find(|set| set.layout(half) == Some(layout));
        match native {
            Some(instructions) => Self { instructions, layout, cache_bytes: 0 },
            None => {
                let layout = Layout { encoding: Encoding::F32, panel: 8 };
                Self { instructions: InstructionSet::Portable, layout, cache_bytes: 0 }
            }
        }
    }

    /// The same instructions with another layout. Dispatching on the result panics if they cannot multiply it.
    pub(super) fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The same instructions in `f32`, which every set has.
    pub(super) fn with_f32(self) -> Self {
        self.with_layout(self.instructions.layout(false).unwrap_or(self.layout))
    }

    pub fn instructions(self) -> InstructionSet {
        self.instructions
    }

    pub fn layout(self) -> Layout {
        self.layout
    }

    pub(super) fn cache_bytes(self) -> usize {
        self.cache_bytes
    }
}

/// One core's share of the level-2 cache. Where Linux does not report it, this assumes a Raspberry Pi 4.
pub fn level2_cache_bytes() -> usize {
    let read = |name: &str| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index2/{name}")).ok();
    let share = || {
        let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        let sharers: u32 =
            read("shared_cpu_map")?.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones).sum();
        Some(kibibytes * 1024 / sharers.max(1) as usize)
    };
    share().unwrap_or(256 * 1024)
}
