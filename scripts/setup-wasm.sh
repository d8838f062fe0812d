#!/usr/bin/env bash
# Installs a Rust compiler for wasm32-unknown-unknown. conda-forge's comes first because the committed guests were
# built with it, and another compiler gives other bytes.
source "$(dirname "$0")/common.sh"

version=$(cat guests/rustc-version)
target=wasm32-unknown-unknown

if [ -d "$TOOLS/rust-wasm/lib/rustlib/$target" ] && [[ $("$TOOLS/rust-wasm/bin/rustc" --version) == "rustc $version "* ]]; then
  exit 0
elif have micromamba; then
  conda_create "$TOOLS/rust-wasm" "rust=$version" "rust-std-$target=$version"
elif [ -d "$(rustc --print sysroot)/lib/rustlib/$target" ]; then
  exit 0
elif have rustup; then
  say "adding the $target target with rustup"
  rustup target add "$target" || fail "rustup could not add $target; install micromamba and run this again"
else
  fail "Rust's $target target is missing; install rustup or micromamba and run this again"
fi
