#!/usr/bin/env bash
# Runs all tests: Rust's, then those that compare the binary with diffusers and ONNX Runtime.
# The first run installs those in .venv and downloads the default model.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 tools/environment.py >/dev/null &
installing=$!
cargo build --release --locked --all-targets
wait "$installing"

XDG_CACHE_HOME=$(realpath "${CARGO_TARGET_DIR:-target}")/test-cache cargo test --release --locked
"$(python3 tools/environment.py)" -m pytest -q
