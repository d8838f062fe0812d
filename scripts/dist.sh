#!/usr/bin/env bash
# Packs dist/ws-host-VERSION-TARGET.tar.gz. The binary is the one that is tested and measured, linked again so that
# it needs only the C library: BLAS, LAPACK, OpenMP and the C++ runtime, which FAISS asks for, go inside it.
source "$(dirname "$0")/common.sh"

[ "$(uname)" = Linux ] || fail "a tarball can be made only on Linux; elsewhere use cargo install"

# archive NAME...: prints the first of these static libraries that the compiler can find.
archive() {
  local name path
  for name in "$@"; do
    path=$(${CXX:-c++} -print-file-name="$name")
    [ ! -f "$path" ] || { realpath "$path"; return; }
  done
  return 1
}

# The reference BLAS comes first: it is small and starts no threads, and ws-host's two kinds of index never call it.
{ archive lapack/liblapack.a && archive libgfortran.a; } >/dev/null || apt_install libblas-dev liblapack-dev gfortran
lacks() { fail "the static library $1 is missing; on Debian or Ubuntu, run: sudo apt-get install libblas-dev liblapack-dev gfortran"; }
blas=$(archive blas/libblas.a libblas.a) || lacks libblas.a
lapack=$(archive lapack/liblapack.a liblapack.a) || lacks liblapack.a
fortran=$(archive libgfortran.a) || lacks libgfortran.a
openmp=$(archive libgomp.a) || lacks libgomp.a
cxx=$(archive libstdc++.a) || lacks libstdc++.a
quadmath=$(archive libquadmath.a) || true

# The linker looks here first, and takes each of these scripts for the shared library of its name.
scripts=$TOOLS/static-link
mkdir -p "$scripts"
for name in blas lapack; do
  echo "GROUP($lapack $blas $fortran $quadmath)" >"$scripts/lib$name.so"
done
echo "INPUT($openmp)" >"$scripts/libgomp.so"
echo "INPUT($cxx)" >"$scripts/libstdc++.so"

built=$(cargo rustc --release --locked --package ws-host --bin ws-host --message-format json-render-diagnostics \
  -- -L "native=$scripts" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | tail -n 1)

name=ws-host-$("$built" --version | cut -d' ' -f2)-$(rustc -vV | sed -n 's/^host: //p')
stage=$(mktemp -d "$TOOLS/scratch.XXXXXX")
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage/$name/completions" dist
strip -o "$stage/$name/ws-host" "$built"
cp -R README.md CHANGELOG.md LICENSE configs deploy docs "$stage/$name"
scripts/notices.sh "$stage/$name/third-party" "$blas" "$lapack" "$fortran" "$openmp" "$cxx" ${quadmath:+"$quadmath"}
for shell in bash zsh fish; do
  "$built" completions "$shell" >"$stage/$name/completions/ws-host.$shell"
done
tar -czf "dist/$name.tar.gz" -C "$stage" --owner=0 --group=0 "$name"
echo "dist/$name.tar.gz"
