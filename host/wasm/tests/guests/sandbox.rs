use ws_wasm::{Error, Kind, Limits, built_in_bytes, check};

use crate::support::{context, controller, gate, import, install, reporting, start, tick};

#[track_caller]
fn assert_fault(limits: Limits, head: &str, step: &str, expected: &str) {
    let fault = start(&controller(head, step), limits).step(tick(0)).unwrap_err();
    assert!(fault.0.contains(expected), "expected {expected:?}, found {fault}");
}

/// Only fuel and the counted budgets can stop a guest under these.
fn patient() -> Limits {
    Limits { step_timeout_ms: 600_000, ..Limits::default() }
}

#[test]
fn a_loop_runs_out_of_fuel() {
    assert_fault(patient(), "", "(loop (br 0))", "guests.limits.step_fuel");
}

#[test]
fn a_bulk_fill_costs_fuel_by_the_byte() {
    let fill = "(memory.fill (i32.const 0) (local.get $now) (i32.const 1000000))";
    assert_fault(Limits { step_fuel: 100_000, ..patient() }, "", fill, "step_fuel");
}

#[test]
fn fuel_is_renewed_for_each_call() {
    let fill = "(memory.fill (i32.const 0) (local.get $now) (i32.const 60000))";
    let mut running = start(&controller("", fill), Limits { step_fuel: 100_000, ..patient() });
    assert!((0..10).all(|step| running.step(tick(step)).is_ok()));
}

#[test]
fn the_clock_stops_what_fuel_does_not() {
    let limits = Limits { step_fuel: 1 << 60, step_timeout_ms: 1, ..Limits::default() };
    assert_fault(limits, "", "(loop (br 0))", "step_timeout_ms");
}

#[test]
fn endless_recursion_is_a_fault() {
    let recurse = "(call $step (i32.const 0) (i32.const 0) (f32.const 0) (f32.const 0))";
    assert_fault(patient(), "", recurse, "call stack exhausted");
}

#[test]
fn memories_share_one_allowance() {
    let grow = "(drop (memory.grow $other (i32.const 24)))";
    assert_fault(Limits { memory_mib: 2, ..patient() }, "(memory $other 0)", grow, "memory_mib");
}

#[test]
fn tables_count_as_memory() {
    let grow = "(drop (table.grow $table (ref.null func) (i32.const 1000)))";
    let limits = Limits { memory_mib: 1, ..patient() };
    assert_fault(limits, "(table $table 0 funcref)", grow, "memory_mib");
}

#[test]
fn host_calls_are_counted() {
    assert_fault(patient(), "", "(loop (call $report (i32.const 0)) (br 0))", "step_host_calls");
}

#[test]
fn encoding_costs_more_than_the_size_of_its_text() {
    let encode = import("request", "encode", "(param i32 i32 i32)");
    let step = "(call $call (i32.const 8192) (i32.const 500000) (i32.const 16))";
    assert_fault(patient(), &encode, step, "step_host_mib");
}

#[test]
fn handles_that_are_never_dropped_run_out() {
    let messages = import("request", "messages", "(param i32)");
    let step = "(loop (call $call (i32.const 16)) (br 0))";
    assert_fault(Limits { resources: 100, ..patient() }, &messages, step, "limits.resources");
}

#[test]
fn imports_that_run_a_model_or_a_search_cost_more_than_their_size() {
    let costly = [
        ("workspace", "broadcast", "(param i32 i32)", "(i32.const 8192) (i32.const 500000)"),
        ("memory", "recall", "(param i32 i32)", "(i32.const 64) (i32.const 7)"),
    ];
    for (interface, name, params, arguments) in costly {
        let (head, step) = (import(interface, name, params), format!("(call $call {arguments})"));
        assert_fault(Limits { step_host_mib: 1, ..patient() }, &head, &step, "step_host_mib");
    }
}

#[test]
fn a_gates_strength_must_lie_between_zero_and_one() {
    let open = |kv| {
        let guest = install(&gate(kv), patient()).unwrap();
        guest.start_gate(context(0, None), "{}").unwrap().open(tick(0))
    };
    assert_eq!(open("0.25").unwrap().kv, 0.25);
    for kv in ["nan", "1.5", "-1"] {
        assert!(open(kv).unwrap_err().0.contains("expected strengths from 0 to 1"));
    }
}

#[test]
fn a_component_and_a_plain_module_both_load() {
    let module = reporting(1);
    let component =
        wit_component::ComponentEncoder::default().module(&module).unwrap().encode().unwrap();
    for bytes in [module, component] {
        assert_eq!(check(&bytes, patient()).unwrap().kind, Kind::Controller);
    }
}

#[test]
fn a_file_that_is_no_guest_is_told_what_was_expected() {
    let whole = reporting(1);
    // Its middle is inside the code section.
    let gate_file = built_in_bytes(Kind::Gate, "default").unwrap();
    let cases = [
        (b"#!/bin/sh".to_vec(), "expected a WebAssembly component or module"),
        (whole[..whole.len() / 2].to_vec(), "expected a whole module"),
        (gate_file[..gate_file.len() / 2].to_vec(), "unexpected end"),
        (wat::parse_str("(component)").unwrap(), "expected a controller, gate or memory-policy"),
        (vec![0; 2 << 20], "module_mib"),
        (controller("(memory 64)", ""), "memory_mib"),
    ];
    for (bytes, expected) in cases {
        let error = check(&bytes, Limits { module_mib: 1, memory_mib: 2, ..patient() });
        assert!(matches!(&error, Err(Error::Invalid(why)) if why.contains(expected)), "{error:?}");
    }
}
