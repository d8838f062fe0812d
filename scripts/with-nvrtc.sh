#!/usr/bin/env bash
# Runs a command with WS_NVRTC naming the CUDA compiler library that setup-python.sh installed, so that the kernels
# are compiled on a machine with no GPU. NVIDIA publishes none for macOS.
source "$(dirname "$0")/common.sh"

if [ "$(uname)" = Linux ]; then
  libraries=("$TOOLS"/python/lib/python3*/site-packages/nvidia/*/lib/libnvrtc.so.*)
  [ -f "${libraries[0]}" ] || fail "NVRTC is missing from $TOOLS/python; run scripts/setup-python.sh"
  export WS_NVRTC=${libraries[0]}
fi
exec "$@"
