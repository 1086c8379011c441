#!/usr/bin/env bash
# Runs the unit tests, the kernels' among them, under AddressSanitizer. Unlike valgrind it runs AVX-512.
set -euo pipefail

# Cargo calls this script in place of the compiler for this crate alone, so no dependency is built again.
if [ $# -gt 0 ]; then
  [[ " $* " == *" --test "* ]] || exec "$@"
  RUSTC_BOOTSTRAP=1 exec "$@" -Zsanitizer=address -Cunsafe-allow-abi-mismatch=sanitizer -Copt-level=1
fi

RUSTC_WORKSPACE_WRAPPER=$(realpath "$0")
cd "$(dirname "$0")/.."
export RUSTC_WORKSPACE_WRAPPER
XDG_CACHE_HOME=$(realpath -m "${CARGO_TARGET_DIR:-target}")/test-cache cargo test --release --locked --lib
