#!/usr/bin/env bash
# Installs the system packages that building the host needs, or names them where it cannot.
source "$(dirname "$0")/common.sh"

# FAISS is built from source, and asks for this CMake.
cmake_wanted=3.24
rust_wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)

{ have cargo && have rustc; } || fail "Rust $rust_wanted or later is missing; install it with rustup (https://rustup.rs)"
found=$(rustc --version | cut -d' ' -f2)
at_least "$rust_wanted" "$found" || fail "Rust $rust_wanted or later is needed, and this is $found; run: rustup update stable"

# links FLAG...: whether a C++ program builds with these flags.
links() { ${CXX:-c++} -x c++ - -o /dev/null "$@" <<<'int main() {}' 2>/dev/null; }

# Prints Debian's names for what is missing.
missing() {
  local packages=()
  { have cc && links -fopenmp -lgomp; } || packages+=(build-essential)
  have cmake || packages+=(cmake)
  links -lblas -llapack || packages+=(libopenblas-dev)
  echo "${packages[*]:-}"
}

read -ra packages <<<"$(missing)"
if [ ${#packages[@]} -gt 0 ]; then
  apt_install "${packages[@]}"
  read -ra packages <<<"$(missing)"
fi
if [ ${#packages[@]} -gt 0 ]; then
  say "the build needs C and C++ compilers with GNU OpenMP, CMake $cmake_wanted or later, BLAS and LAPACK"
  say "on Debian or Ubuntu, run: sudo apt-get install ${packages[*]}"
  fail "on Fedora, run: sudo dnf install gcc-c++ cmake blas-devel lapack-devel"
fi

found=$(cmake --version | sed -n '1s/.* version //p')
at_least "$cmake_wanted" "$found" ||
  fail "CMake $cmake_wanted or later is needed, and this is $found; put a newer one first on PATH, as with: pipx install cmake"
