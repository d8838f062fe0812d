#!/usr/bin/env bash
# notices.sh FOLDER [ARCHIVE...]: fills FOLDER with the licences of what the binary holds, which are its crates, Rust's
# standard library and these static libraries. The crates must have been fetched.
source "$(dirname "$0")/common.sh"

folder=$1
shift
mkdir -p "$folder"

# The project's own crates have a path in brackets. Some others ship no text, so the list names each one's licence.
cargo tree --locked --package ws-host --edges normal,no-proc-macro --prefix none --no-dedupe --format '{p}: {l}' |
  grep -v '^[^:]* (' | sort -u >"$folder/crates.txt"
while IFS=': ' read -r name version _; do
  crate=$name-${version#v}
  sources=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate")
  [ -d "${sources[0]}" ] || fail "cannot find the source of $crate, for its licence; run cargo fetch"
  find "${sources[0]}" -type f -regextype posix-extended -iregex '.*/((un)?licen[cs]e|copying|copyright|notice)[^/]*' \
    ! -name '*.rs' -printf '%P\n' | while read -r file; do
    install -D -m 644 "${sources[0]}/$file" "$folder/$crate/$file"
  done
done <"$folder/crates.txt"

# keep FILE NAME WHAT
keep() {
  if [ -f "$1" ]; then
    install -D -m 644 "$1" "$folder/$2"
  else
    say "found no licence for $3; add it before you share the tarball"
  fi
}
keep "$(rustc --print sysroot)/share/doc/rust/COPYRIGHT-library.html" rust/COPYRIGHT.html "Rust's standard library"
for archive in "$@"; do
  package=$(dpkg --search "$archive" 2>/dev/null | cut -d: -f1) || true
  keep "/usr/share/doc/$package/copyright" "$(basename "$archive" .a)/copyright" "$archive"
done
