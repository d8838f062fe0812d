#!/usr/bin/env bash
# Builds the built-in guests into built/KIND/NAME.wasm, or with --check compares them with the files there.
#
#   WS_WASM_TOOLCHAIN    a folder with a cargo and a rustc that have the wasm target (default: those on PATH)
#   WS_GUEST_TARGET_DIR  cargo's target folder (default: guests/target)
#
# One compiler gives the same bytes from any checkout folder, and the committed files come from the one in
# rustc-version, on x86-64 Linux. With another, --check only builds the guests, unless CI is set.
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
describe() { "$rustc" -vV | sed -n "s/^$1: //p"; }

pinned="$(cat rustc-version) on x86_64-unknown-linux-gnu"
compiler="$(describe release) on $(describe host)"
compare=true
if [ "$compiler" != "$pinned" ]; then
  echo "the committed guests come from rustc $pinned, and this is $compiler" >&2
  if [ $# -eq 0 ]; then
    echo "these files will work, but CI accepts only that compiler's bytes; with micromamba, make installs it" >&2
  elif [ -z "${CI:-}" ]; then
    echo "skipping the comparison of bytes" >&2
    compare=false
  fi
fi

# Panic messages hold the paths of source files. Of the prefixes that match a path, the last one wins.
cargo fetch --locked --quiet # so that the sources' folder exists
flags=("--remap-path-prefix=$(dirname "$guests")=/ws-host")
for sources in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*; do
  flags+=("--remap-path-prefix=$sources=/crates")
done
flags+=("--remap-path-prefix=$("$rustc" --print sysroot)/lib/rustlib/src/rust=/rustc/$(describe commit-hash)")

CARGO_ENCODED_RUSTFLAGS=$(IFS=$'\x1f'; echo "${flags[*]}") CARGO_INCREMENTAL=0 \
  cargo build --locked --release --workspace --target wasm32-unknown-unknown --target-dir "$target_dir"

status=0
for crate in controller/* gate/* memory-policy/*; do
  fresh="$target_dir/wasm32-unknown-unknown/release/${crate//[\/-]/_}.wasm"
  if [ $# -eq 0 ]; then
    mkdir -p "built/$(dirname "$crate")"
    cmp -s "$fresh" "built/$crate.wasm" || install -m 644 "$fresh" "built/$crate.wasm"
  elif [ ! -f "built/$crate.wasm" ] || { $compare && ! cmp -s "$fresh" "built/$crate.wasm"; }; then
    echo "guests/built/$crate.wasm is not what rustc $compiler makes of its source; run make guests" >&2
    status=1
  fi
done
for file in built/*/*.wasm; do
  crate=${file#built/}
  [ -d "${crate%.wasm}" ] || { echo "guests/$file has no source" >&2; status=1; }
done
exit $status
