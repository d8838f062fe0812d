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
