#!/usr/bin/env bash
# Builds the release archive for one of Cross.toml's targets, checks what its binary needs, and makes an image with it.
set -euo pipefail
cd "$(dirname "$0")/.."
target=${1:?name a target, such as aarch64-unknown-linux-gnu}
most_bytes=40000000
. tools/cross.sh

"$zigbuild" zigbuild --profile dist --locked --target "$zig_target"
binary=$builds/$target/dist/fewstep
check_glibc "$binary"
bytes=$(stat --format=%s "$binary")
[ "$bytes" -le "$most_bytes" ] || { echo "error: the binary has $bytes bytes, above $most_bytes" >&2; exit 1; }

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
[[ $target == aarch64-* ]] && run=(qemu-aarch64 -cpu cortex-a72 "$binary") || run=("$binary")
XDG_CACHE_HOME=$work "${run[@]}" generate -m tests/fixtures/bundle-v1 --steps 5 -o "$work/check.png"

name=fewstep-v$("${run[@]}" --version | cut -d ' ' -f 2)-$target
mkdir -p "$work/$name" "$builds/archives"
cp -r "$binary" README.md CHANGELOG.md LICENSE docs "$work/$name"
# The vocabulary in the binary comes under this licence.
cp --parents models/clip/LICENSE "$work/$name"
cd "$builds/archives"
tar -czf "$name.tar.gz" -C "$work" "$name"
sha256sum "$name.tar.gz" >"$name.tar.gz.sha256"
echo "$PWD/$name.tar.gz"
