#!/usr/bin/env bash
# Installs PostgreSQL with pgvector for the tests, which start it themselves: conda-forge's build, or else the system's
# packages. Either way, the programs end up in TOOLS/postgres/bin.
source "$(dirname "$0")/common.sh"

home=$TOOLS/postgres

[ ! -f "$home/installed" ] || exit 0

if ! { have micromamba && conda_create "$home" postgresql=18 pgvector=0.8.1; }; then
  lacks() { fail "the tests need PostgreSQL with pgvector; install micromamba, or use Debian 13, Ubuntu 24.04 or later"; }
  { have apt-get && have dpkg-deb; } || lacks
  scratch=$(mktemp -d "$TOOLS/scratch.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT

  say "unpacking the packages of PostgreSQL and pgvector into $home"
  # The newest pgvector decides which PostgreSQL is needed.
  apt_unpack "$scratch/pgvector" 'postgresql-[0-9]+-pgvector' || lacks
  major=$(ls "$scratch/pgvector/usr/lib/postgresql")
  apt_unpack "$scratch/kept" "postgresql-$major" "postgresql-client-$major" || lacks
  cp -a "$scratch/pgvector/." "$scratch/kept"

  mkdir -p "$scratch/kept/bin"
  for program in initdb postgres psql; do
    cat >"$scratch/kept/bin/$program" <<SCRIPT
#!/bin/sh
lib=\$(dirname "\$0")/../usr/lib
LD_LIBRARY_PATH=\$(printf '%s:' "\$lib"/*-linux-*)\$lib exec "\$lib/postgresql/$major/bin/$program" "\$@"
SCRIPT
    chmod +x "$scratch/kept/bin/$program"
  done
  rm -rf "$home"
  mv "$scratch/kept" "$home"
fi
touch "$home/installed"
