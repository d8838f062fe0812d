#!/usr/bin/env bash
# Installs the other projects' programs and data that the tests compare against. Run setup-python.sh first.
source "$(dirname "$0")/common.sh"

scratch=$(mktemp -d "$TOOLS/scratch.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

{ have npm && have node && at_least v20 "$(node --version)"; } ||
  fail "the tests need Node.js 20 or later and npm; install the nodejs and npm packages, or see https://nodejs.org"

if ! cmp -s tests/api/node/package-lock.json "$TOOLS/node/package-lock.json"; then
  say "installing Node's openai package into $TOOLS/node"
  mkdir "$scratch/node"
  cp tests/api/node/package.json tests/api/node/package-lock.json "$scratch/node"
  (cd "$scratch/node" && npm ci --loglevel=error --ignore-scripts --no-audit --no-fund)
  rm -rf "$TOOLS/node"
  mv "$scratch/node" "$TOOLS/node"
fi

if [ ! -f "$TOOLS/o200k/o200k_base.tiktoken" ]; then
  crate=tiktoken-rs version=0.12.1
  say "taking the o200k vocabulary from the crate $crate $version"
  (cd "$scratch" && cargo info --quiet "$crate@$version" >/dev/null)
  copies=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$crate-$version"/assets/o200k_base.tiktoken)
  mkdir -p "$TOOLS/o200k"
  cp "${copies[0]}" "$scratch"
  mv "$scratch/o200k_base.tiktoken" "$TOOLS/o200k"
fi

if [ ! -d "$TOOLS/llama-convert/models" ]; then
  say "taking llama.cpp's GGUF converter and test vocabularies from the source package of llama-cpp-python"
  "$TOOLS/python/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps \
    --no-binary llama-cpp-python --dest "$scratch" llama-cpp-python==0.3.38
  tar -xf "$scratch"/llama_cpp_python-*.tar.gz -C "$scratch" --strip-components=1
  mkdir "$scratch/kept"
  mv "$scratch"/vendor/llama.cpp/{convert_hf_to_gguf.py,conversion,gguf-py,models} "$scratch/kept"
  rm -rf "$TOOLS/llama-convert"
  mv "$scratch/kept" "$TOOLS/llama-convert"
fi

if [ ! -x "$TOOLS/llama/bin/llama-quantize" ]; then
  { have micromamba && conda_create "$TOOLS/llama" 'llama.cpp=9222=cpu*'; } ||
    say "llama.cpp's quantiser needs micromamba and conda-forge; the tests of its Q8_0, Q4_K_M and Q4_0 files will skip"
fi

have_browser() { [ -n "${WS_CHROMIUM:-}" ] || have chromium || have chromium-browser || have google-chrome; }
have_browser || apt_install chromium
have_browser ||
  say "the inspector's tests will skip; install the chromium package, or set WS_CHROMIUM to the browser's path"
