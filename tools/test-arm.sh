#!/usr/bin/env bash
# Cross-builds for aarch64, runs the tests under qemu as a Raspberry Pi 4 and 5, compares an image
# with this machine's, and checks the inner loops with llvm-mca. On Debian or Ubuntu it installs
# what it lacks. Emulated times mean nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
target=aarch64-unknown-linux-gnu
builds=${CARGO_TARGET_DIR:-target}
export CARGO_PROFILE_RELEASE_LTO=false CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16

mca() { compgen -c llvm-mca | sort -V | tail -n 1; }
if ! command -v aarch64-linux-gnu-gcc qemu-aarch64 | grep -c . | grep -qx 2 || [ -z "$(mca)" ]; then
  [ "$(id -u)" = 0 ] && as_root=() || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user llvm-19 >/dev/null
fi

python=$(python3 tools/environment.py)
cargo build --release --locked

# Where rustup cannot add the target, conda-forge has a whole toolchain with it.
if [ ! -d "$(rustc --print sysroot)/lib/rustlib/$target" ] && ! rustup target add "$target"; then
  toolchain=$(realpath "$builds")/arm-toolchain
  [ -x "$toolchain/bin/cargo" ] ||
    micromamba create -y -q -p "$toolchain" -c conda-forge --no-deps rust=1.94 \
      "rust-std-$target=1.94" "rust-std-$(uname -m)-unknown-linux-gnu=1.94" libgcc libzlib
  export PATH=$toolchain/bin:$PATH
fi

export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
cache=$(realpath "$builds")/test-cache
fewer=(--release --locked --target "$target" --no-default-features --features cli,train)
cargo clippy "${fewer[@]}" -- -D warnings
test_as() {
  XDG_CACHE_HOME=$cache CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu $1" \
    cargo test "${fewer[@]}" --tests
}
test_as cortex-a72 &
older=$!
test_as cortex-a76
wait "$older"

arm=$builds/$target/release/fewstep
"$python" tools/check_arm.py --native "$builds/release/fewstep" --arm "$arm" --llvm-mca "$(mca)" "$@"
