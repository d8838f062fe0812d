#!/usr/bin/env bash
# Checks for what building the host needs, and names whatever is missing.
source "$(dirname "$0")/common.sh"

wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
have cargo || fail "Rust $wanted or later is missing; install it with rustup (https://rustup.rs)"
found=$(rustc --version | cut -d' ' -f2)
[ "$(printf '%s\n' "$wanted" "$found" | sort -V | head -n 1)" = "$wanted" ] ||
  fail "Rust $wanted or later is needed, and this is $found; run: rustup update stable"

if ! have "${CC:-cc}" || ! have "${CXX:-c++}"; then
  fail "a C or C++ compiler is missing; install build-essential (Debian, Ubuntu), gcc and gcc-c++ (Fedora)," \
    "or run xcode-select --install (macOS)"
fi
