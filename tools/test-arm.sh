#!/usr/bin/env bash
# Cross-builds for aarch64 as the release does, runs the tests under qemu as a Raspberry Pi 4 and 5, compares images
# with this machine's, and checks the inner loops with llvm-mca. Emulated times mean nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(python3 tools/environment.py)
cargo build --release --locked

target=aarch64-unknown-linux-gnu
. tools/cross.sh
mca() { compgen -c llvm-mca | sort -V | tail -n 1; }
if ! command -v aarch64-linux-gnu-objdump >/dev/null || [ -z "$(mca)" ]; then
  install_packages binutils-aarch64-linux-gnu llvm-19
fi

fewer=(--release --locked --target "$zig_target" --no-default-features --features "cli,text,train")
# The loops are found by their symbols, which Zig strips along with debug information.
fewer+=(--config 'profile.release.package.fewstep.strip="none"')
"$zigbuild" clippy "${fewer[@]}" -- -D warnings
# One build serves both boards, because two cargo-zigbuild processes that start at once can fail.
tests=$("$zigbuild" test "${fewer[@]}" --tests --no-run --message-format json-render-diagnostics | python3 -c '
import json, sys
for message in map(json.loads, sys.stdin):
    if message.get("executable") and message["profile"]["test"]:
        print(message["executable"])')
test_as() {
  while read -r test; do
    EMULATED=1 XDG_CACHE_HOME=$builds/test-cache qemu-aarch64 -cpu "$1" "$test" </dev/null
  done <<<"$tests"
}
test_as cortex-a72 &
older=$!
test_as cortex-a76
wait "$older"

arm=$builds/$target/release/fewstep
check_glibc "$arm"
"$python" tools/check_arm.py --native "$builds/release/fewstep" --arm "$arm" --llvm-mca "$(mca)" "$@"
