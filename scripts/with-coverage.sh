#!/usr/bin/env bash
# with-coverage.sh RUSTC ARGUMENT...: a RUSTC_WRAPPER that gives libFuzzer its counters in the crates that are fuzzed.
case ${CARGO_CRATE_NAME:-} in
  ws_core | ws_tokenizer | ws_model | ws_chat | ws_memory | ws_wasm | ws_fuzz | llguidance)
    exec "$@" -C overflow-checks -C debug-assertions -C passes=sancov-module -C llvm-args=-sanitizer-coverage-level=4 \
      -Cllvm-args=-sanitizer-coverage-{inline-8bit-counters,pc-table,trace-compares}
    ;;
  *) exec "$@" ;;
esac
