#!/usr/bin/env bash
# Builds the built-in guests into built/KIND/NAME.wasm, or with --check compares them with the files there.
#
#   WS_WASM_TOOLCHAIN    a folder with a cargo and a rustc that have the wasm target (default: those on PATH)
#   WS_GUEST_TARGET_DIR  cargo's target folder (default: guests/target)
#
# One compiler version gives the same bytes from any checkout folder.
set -euo pipefail

case "$*" in
  "" | --check) ;;
  *) echo "usage: $0 [--check]" >&2; exit 2 ;;
esac

guests=$(cd "$(dirname "$0")" && pwd -P)
mkdir -p "${WS_GUEST_TARGET_DIR:=$guests/target}"
target_dir=$(cd "$WS_GUEST_TARGET_DIR" && pwd -P)
cd "$guests"

if [ -n "${WS_WASM_TOOLCHAIN:-}" ]; then
  export PATH="$WS_WASM_TOOLCHAIN:$PATH" RUSTC="$WS_WASM_TOOLCHAIN/rustc"
fi
rustc=${RUSTC:-rustc}

# Panic messages hold the paths of source files. Of the prefixes that match a path, the last one wins.
cargo fetch --locked --quiet # so that the sources' folder exists
flags=("--remap-path-prefix=$(dirname "$guests")=/ws-host")
for sources in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
  flags+=("--remap-path-prefix=$sources=/crates")
done
commit=$("$rustc" -vV | sed -n 's/^commit-hash: //p')
flags+=("--remap-path-prefix=$("$rustc" --print sysroot)/lib/rustlib/src/rust=/rustc/$commit")

CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f'; echo "${flags[*]}") CARGO_INCREMENTAL=0 \
  cargo build --locked --release --workspace --target wasm32-unknown-unknown --target-dir "$target_dir"

status=0
for crate in controller/* gate/* memory-policy/*; do
  fresh="$target_dir/wasm32-unknown-unknown/release/${crate//[\/-]/_}.wasm"
  if [ $# -eq 0 ]; then
    mkdir -p "built/$(dirname "$crate")"
    cmp -s "$fresh" "built/$crate.wasm" || install -m 644 "$fresh" "built/$crate.wasm"
  elif ! cmp -s "$fresh" "built/$crate.wasm"; then
    echo "guests/built/$crate.wasm is not what $("$rustc" --version) makes of its source; run guests/build.sh" >&2
    status=1
  fi
done
for file in built/*/*.wasm; do
  crate=${file#built/}
  [ -d "${crate%.wasm}" ] || { echo "guests/$file has no source" >&2; status=1; }
done
exit $status
