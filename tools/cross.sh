# shellcheck shell=bash
# Sets up building for $target with Zig, and running the result. It is sourced from the project's root. On Debian or
# Ubuntu it installs what it lacks.

builds=$(realpath -m "${CARGO_TARGET_DIR:-target}")

# The oldest glibc that the binary may need. A static one has none.
glibc=$(python3 -c 'import sys, tomllib
print(tomllib.load(open("Cross.toml", "rb"))["target"][sys.argv[1]].get("zig", ""))' "${target:?}")
zig_target=$target${glibc:+.$glibc}

install_packages() {
  [ "$(id -u)" = 0 ] && as_root=() || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
if ! command -v qemu-aarch64 >/dev/null || [ ! -e "$QEMU_LD_PREFIX/lib/libc.so.6" ]; then
  install_packages qemu-user libc6-arm64-cross
fi

if [ ! -x "$builds/zig/bin/cargo-zigbuild" ]; then
  python3 -m venv "$builds/zig"
  "$builds/zig/bin/pip" install --quiet cargo-zigbuild==0.25.1 ziglang==0.17.1
fi
export CARGO_ZIGBUILD_PYTHON_PATH=$builds/zig/bin/python
zigbuild=$builds/zig/bin/cargo-zigbuild

[ -d "$(rustc --print sysroot)/lib/rustlib/$target" ] || rustup target add "$target"

# Fails if a binary needs a newer glibc than $glibc, or any where that is empty.
check_glibc() {
  local needed
  needed=$(readelf --version-info "$1" | sed -n 's/.*Name: GLIBC_\([0-9.]*\).*/\1/p' | sort -V | tail -n 1)
  echo "$1 needs glibc ${needed:-of no version}"
  if [ "$(printf '%s\n' "$needed" "$glibc" | sort -V | tail -n 1)" != "$glibc" ]; then
    echo "error: that is above the floor of ${glibc:-a static binary}" >&2
    return 1
  fi
}
