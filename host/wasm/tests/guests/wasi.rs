use ws_wasm::Limits;

use crate::support::{controller, install, reports, start, tick};

fn run(head: &str, step: &str, seed: u64) -> Vec<u64> {
    reports(&install(&controller(head, step), Limits::default()).unwrap(), seed)
}

const ENVIRONMENT: &str =
    r#"(import "wasi:cli/environment@0.2.0" "get-environment" (func $environment (param i32)))"#;

#[test]
fn the_environment_is_empty() {
    let step = "(i32.store (i32.const 20) (i32.const 9))
                (call $environment (i32.const 16))
                (call $report (i32.load (i32.const 20)))";
    assert_eq!(run(ENVIRONMENT, step, 0), [0]);
}

#[test]
fn wasi_calls_count_as_host_calls() {
    let guest = controller(ENVIRONMENT, "(loop (call $environment (i32.const 16)) (br 0))");
    let limits = Limits { step_fuel: 1 << 60, step_timeout_ms: 600_000, ..Limits::default() };
    let fault = start(&guest, limits).step(tick(0)).unwrap_err();
    assert!(fault.0.contains("step_host_calls"), "{fault}");
}

#[test]
fn random_numbers_follow_from_the_seed() {
    let head = r#"(import "wasi:random/random@0.2.0" "get-random-u64" (func $draw (result i64)))"#;
    let step = "(call $report (i32.wrap_i64 (call $draw)))";
    assert_eq!(run(head, step, 1), run(head, step, 1));
    assert_ne!(run(head, step, 1), run(head, step, 2));
}

#[test]
fn a_days_sleep_only_moves_the_clock() {
    let head = r#"
        (import "wasi:clocks/monotonic-clock@0.2.0" "now" (func $clock (result i64)))
        (import "wasi:clocks/monotonic-clock@0.2.0" "subscribe-duration"
            (func $timer (param i64) (result i32)))
        (import "wasi:io/poll@0.2.0" "[method]pollable.block" (func $block (param i32)))"#;
    let step = "(call $block (call $timer (i64.const 86400000000000)))
                (call $report (i32.wrap_i64 (i64.div_u (call $clock) (i64.const 1000000000))))";
    assert_eq!(run(head, step, 0), [86_400]);
}

#[test]
fn writing_past_the_logs_limit_still_succeeds() {
    let head = r#"
        (import "wasi:cli/stderr@0.2.0" "get-stderr" (func $stderr (result i32)))
        (import "wasi:io/streams@0.2.0" "[method]output-stream.blocking-write-and-flush"
            (func $write (param i32 i32 i32 i32)))"#;
    let write = "(call $write (call $stderr) (i32.const 8192) (i32.const 4096) (i32.const 16))
                 (call $report (i32.load8_u (i32.const 16)))";
    assert_eq!(run(head, &write.repeat(8), 0), [0; 8]);
}

#[test]
fn a_write_larger_than_the_stream_permits_is_a_fault() {
    let head = r#"
        (import "wasi:cli/stderr@0.2.0" "get-stderr" (func $stderr (result i32)))
        (import "wasi:io/streams@0.2.0" "[method]output-stream.write"
            (func $write (param i32 i32 i32 i32)))"#;
    let step = "(call $write (call $stderr) (i32.const 8192) (i32.const 500000) (i32.const 16))";
    let fault = start(&controller(head, step), Limits::default()).step(tick(0)).unwrap_err();
    assert!(fault.0.contains("`check-write` permits"), "{fault}");
}
