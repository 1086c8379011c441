#!/usr/bin/env bash
# Checks the thread pool with loom. The models are a small crate of their own, so nothing of fewstep is built.
set -euo pipefail
cd "$(dirname "$0")/.."

manifest=src/kernels/loom/Cargo.toml
cargo fmt --manifest-path "$manifest" --check
cargo test --locked --manifest-path "$manifest" --target-dir "${CARGO_TARGET_DIR:-target}/loom" "$@"
