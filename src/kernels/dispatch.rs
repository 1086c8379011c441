//! From an engine, which is a value, to the type that a generic kernel is compiled for.
//!
//! An engine exists only for an instruction set that this CPU has. So the CPU supports the type that each of these
//! macros names, which unsafe code in `$body` may rely on.

/// Evaluates `$body` with `$A` as an alias of `$arithmetic`, which must have the engine's layout.
macro_rules! with_arithmetic {
    ($arithmetic:ty, $engine:expr, $A:ident => $body:expr) => {{
        type $A = $arithmetic;
        assert_eq!(<$A as $crate::kernels::simd::Arithmetic>::LAYOUT, $engine.layout());
        $body
    }};
}
pub(super) use with_arithmetic;

/// Evaluates `$body` with `$A` naming the engine's [`Arithmetic`](super::simd::Arithmetic), in 32 or 16 bits.
/// `$A::LAYOUT` is the engine's layout; this panics if the instruction set has no such arithmetic.
macro_rules! dispatch {
    ($engine:expr, $A:ident => $body:expr) => {{
        use $crate::kernels::dispatch::with_arithmetic;
        #[allow(unused_imports)]
        use $crate::kernels::engine::InstructionSet::*;
        use $crate::kernels::simd::{self, portable::BroadcastF32};
        match ($engine.instructions(), $engine.layout().encoding.is_scaled()) {
            #[cfg(target_arch = "x86_64")]
            (Avx2 | Avx2Vnni, false) => with_arithmetic!(BroadcastF32<simd::x86::Avx2>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx2, true) => with_arithmetic!(simd::x86::Avx2I16, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx2Vnni, true) => with_arithmetic!(simd::x86::Avx2VnniI16, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512 | Avx512Vnni, false) => with_arithmetic!(BroadcastF32<simd::x86::Avx512>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512, true) => with_arithmetic!(simd::x86::Avx512I16, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512Vnni, true) => with_arithmetic!(simd::x86::Avx512VnniI16, $engine, $A => $body),
            #[cfg(target_arch = "aarch64")]
            (Neon | NeonFp16, false) => with_arithmetic!(simd::neon::NeonF32, $engine, $A => $body),
            #[cfg(target_arch = "aarch64")]
            (NeonFp16, true) => with_arithmetic!(simd::neon::NeonF16, $engine, $A => $body),
            _ => with_arithmetic!(BroadcastF32<simd::portable::Portable>, $engine, $A => $body),
        }
    }};
}
pub(super) use dispatch;

/// Like [`dispatch`], with the 12-bit and 8-bit encodings as well. Only convolutions have quantised weights, so no
/// other kernel is compiled for those.
macro_rules! dispatch_quantised {
    ($engine:expr, $A:ident => $body:expr) => {{
        #[allow(unused_imports)]
        use $crate::kernels::{dispatch::with_arithmetic, engine::InstructionSet::*, layout::Encoding::*, simd::*};
        match ($engine.instructions(), $engine.layout().encoding) {
            #[cfg(target_arch = "x86_64")]
            (Avx2, I12) => with_arithmetic!(x86::I12Weights<x86::Avx2I16>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx2Vnni, I12) => with_arithmetic!(x86::I12Weights<x86::Avx2VnniI16>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx2Vnni, I8) => with_arithmetic!(x86::Avx2VnniI8, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512, I12) => with_arithmetic!(x86::I12Weights<x86::Avx512I16>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512Vnni, I12) => with_arithmetic!(x86::I12Weights<x86::Avx512VnniI16>, $engine, $A => $body),
            #[cfg(target_arch = "x86_64")]
            (Avx512Vnni, I8) => with_arithmetic!(x86::Avx512VnniI8, $engine, $A => $body),
            #[cfg(target_arch = "aarch64")]
            (NeonFp16, I8) => with_arithmetic!(neon::NeonI8, $engine, $A => $body),
            _ => $crate::kernels::dispatch::dispatch!($engine, $A => $body),
        }
    }};
}
pub(super) use dispatch_quantised;

/// Evaluates `$body` with `$V` as an alias of `$vector`.
macro_rules! with_vector {
    ($vector:ty, $V:ident => $body:expr) => {{
        type $V = $vector;
        $body
    }};
}
pub(super) use with_vector;

/// Evaluates `$body` with `$V` naming the engine's [`Vector`](super::simd::Vector), for a kernel with no products.
macro_rules! dispatch_vector {
    ($engine:expr, $V:ident => $body:expr) => {{
        #[allow(unused_imports)]
        use $crate::kernels::engine::InstructionSet::*;
        use $crate::kernels::{dispatch::with_vector, simd};
        match $engine.instructions() {
            #[cfg(target_arch = "x86_64")]
            Avx2 | Avx2Vnni => with_vector!(simd::x86::Avx2, $V => $body),
            #[cfg(target_arch = "x86_64")]
            Avx512 | Avx512Vnni => with_vector!(simd::x86::Avx512, $V => $body),
            #[cfg(target_arch = "aarch64")]
            Neon | NeonFp16 => with_vector!(simd::neon::Neon, $V => $body),
            _ => with_vector!(simd::portable::Portable, $V => $body),
        }
    }};
}
pub(super) use dispatch_vector;
