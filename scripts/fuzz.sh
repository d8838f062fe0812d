#!/usr/bin/env bash
# fuzz.sh [SECONDS [TARGET...]]: runs each target of host/fuzz under libFuzzer, for ten minutes by default. Corpora, logs
# and failing inputs are kept in TOOLS/fuzz.
source "$(dirname "$0")/common.sh"

seconds=${1:-600}
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || mapfile -t targets < <(basename -s .dict host/fuzz/seeds/*.dict)
mkdir -p "$TOOLS/fuzz"

# Cargo does not know what a wrapper adds, so the profile of each instrumented crate differs too. They and what depends on
# them are then built beside the ordinary artefacts, and do not replace them.
overrides=()
for package in ws-core llguidance; do
  overrides+=(--config "profile.release.package.$package.overflow-checks=true")
done
built=$(RUSTC_WRAPPER=$PWD/scripts/with-coverage.sh cargo build --release --locked --workspace --bin ws-fuzz \
  --features ws-fuzz/libfuzzer "${overrides[@]}" --message-format json-render-diagnostics |
  sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | tail -n 1)

failed=()
for target in "${targets[@]}"; do
  seeds=host/fuzz/seeds/$target kept=$TOOLS/fuzz/$target
  [ -d "$seeds" ] || fail "there is no target $target; host/fuzz/seeds has a folder for each"
  mkdir -p "$kept"
  WS_FUZZ_TARGET=$target "$built" -max_total_time="$seconds" -timeout=20 -rss_limit_mb=2048 -dict="$seeds.dict" \
    -artifact_prefix="$kept-" "$kept" "$seeds" 2>"$kept.log" || failed+=("$kept.log")
  echo "$target: $(grep -E '^Done|Test unit written' "$kept.log")"
done
[ ${#failed[@]} -eq 0 ] || fail "see ${failed[*]}"
