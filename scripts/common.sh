# shellcheck shell=bash
# Shared by the set-up scripts, which run from the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/ws-host-dev
mkdir -p "$TOOLS"

say() { echo "set-up: $*" >&2; }
fail() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }
# at_least WANTED FOUND: compares two versions.
at_least() { printf '%s\n' "$1" "$2" | sort -V -C; }

# conda_create FOLDER PACKAGE...: a failed install leaves nothing that a rerun would take for a finished one.
conda_create() {
  local folder=$1
  shift
  say "installing $* from conda-forge into $folder"
  rm -rf "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" ||
    { rm -rf "$folder"; return 1; }
}

# Runs a command as root, unless that takes a password which nobody is there to type.
as_root() {
  if [ "$(id -u)" -eq 0 ]; then
    "$@"
  else
    have sudo && { [ -t 0 ] || sudo -n true 2>/dev/null; } && sudo "$@"
  fi
}

# apt_install PACKAGE...: tries, where there is apt-get. The caller checks what is there afterwards.
apt_install() {
  have apt-get || return 0
  say "installing $* with apt-get, which needs root"
  # One unreachable source fails the update, though the others may have the packages.
  as_root apt-get update --quiet --quiet || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@" || true
}

# apt_unpack FOLDER PATTERN...: unpacks packages, and the libraries for them that this system lacks, into a new FOLDER.
# Installing a server's package would need root, and would start a service.
apt_unpack() (
  local folder=$1 package names=() libraries
  shift
  mkdir -p "$folder.apt"/{lists/partial,cache}
  cd "$folder.apt" || exit
  # With package lists of its own, apt needs no root.
  local own=(-o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" -o APT::Sandbox::User="$(id -un)")
  # One unreachable source fails the update, though the others may have the packages.
  apt-get "${own[@]}" --quiet --quiet update || true
  for package in "$@"; do
    package=$(apt-cache "${own[@]}" search --names-only "^$package\$" | cut -d' ' -f1 | sort -V | tail -n 1)
    [ -n "$package" ] || exit 1
    names+=("$package")
  done
  mapfile -t libraries < <(apt-get "${own[@]}" install --simulate --no-install-recommends "${names[@]}" |
    awk '/^Inst lib/ { print $2 }')
  apt-get "${own[@]}" --quiet download "${names[@]}" "${libraries[@]}" || exit
  for package in *.deb; do
    dpkg-deb --extract "$package" "$folder" || exit
  done
)
