#!/usr/bin/env bash
# Runs all tests: Rust's, then those that compare the binary with diffusers and ONNX Runtime.
# The first run installs those in .venv and downloads the default model.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 tools/environment.py >/dev/null &
installing=$!
cargo build --release --locked --all-targets
wait "$installing"

builds=$(realpath "${CARGO_TARGET_DIR:-target}")
XDG_CACHE_HOME=$builds/test-cache cargo test --release --locked
for example in "generate tests/fixtures/bundle-v1 $builds/example.png" {watch,session}" tests/fixtures/bundle-v1" own_denoiser; do
  read -r name model output <<<"$example"
  XDG_CACHE_HOME=$builds/test-cache "$builds/release/examples/$name" ${model:+"$model"} ${output:+"$output"} >/dev/null
done
# PyTorch gains nothing from threads on networks this small, so the cores go to separate tests.
OMP_NUM_THREADS=1 "$(python3 tools/environment.py)" -m pytest -q --numprocesses auto --maxprocesses 4
