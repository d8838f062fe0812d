#!/usr/bin/env bash
# Installs PyTorch's CPU build and tests/requirements.txt into an environment of their own.
source "$(dirname "$0")/common.sh"

torch=2.13.0
home=$TOOLS/python
python=$home/bin/python

cmp -s tests/requirements.txt "$home/installed.txt" && exit 0

if [ ! -x "$python" ]; then
  if have micromamba; then
    conda_create "$home" python=3.12 pip "pytorch-cpu=$torch"
  else
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || fail "Python 3.11 or later is missing"
    say "creating a Python environment in $home"
    python3 -m venv "$home" || { rm -rf "$home"; fail "Python's venv module is missing; install python3-venv"; }
  fi
fi

install() { "$python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore "$@"; }
if ! "$python" -c 'import torch' 2>/dev/null; then
  say "installing torch $torch; on Linux pip's build brings several GB of CUDA libraries, which micromamba avoids"
  install "torch==$torch"
fi
say "installing tests/requirements.txt into $home"
install --requirement tests/requirements.txt
cp tests/requirements.txt "$home/installed.txt"
