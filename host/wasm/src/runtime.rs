//! The process's one wasmtime engine and linker.

use std::sync::LazyLock;
use std::time::Duration;

use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Config, Engine, PoolingAllocationConfig};

use crate::Error;
use crate::bindings::Everything;
use crate::meter::MAX_CORE_INSTANCES;
use crate::state::{State, wasi};

/// Instances alive at once: two guests for each running or queued sequence, with room to spare.
const INSTANCES: u32 = 4096;
/// Guests run on their caller's stack, and a thread has 2 MiB by default.
const STACK_BYTES: usize = 512 << 10;
/// How often a long call is checked against its budgets.
const EPOCH: Duration = Duration::from_millis(25);

pub(crate) struct Runtime {
    pub engine: Engine,
    pub linker: Linker<State>,
}

impl Runtime {
    pub fn get() -> Result<&'static Self, Error> {
        static RUNTIME: LazyLock<Result<Runtime, Error>> = LazyLock::new(|| {
            Runtime::new().map_err(|error| Error::Host(format!("wasmtime cannot run: {error:#}")))
        });
        RUNTIME.as_ref().map_err(Error::clone)
    }

    fn new() -> wasmtime::Result<Self> {
        let engine = Engine::new(config().allocation_strategy(pool())).or_else(|error| {
            tracing::warn!("no address space for a pool, so guests start more slowly: {error:#}");
            Engine::new(
                config()
                    .memory_reservation(0)
                    .memory_reservation_for_growth(4 << 20)
                    .memory_guard_size(64 << 10),
            )
        })?;
        let mut linker = Linker::new(&engine);
        Everything::add_to_linker::<State, HasSelf<State>>(&mut linker, |state| state)?;
        wasi::add_to_linker(&mut linker)?;

        let clock = engine.clone();
        std::thread::Builder::new().name("guest-epoch".into()).spawn(move || {
            loop {
                std::thread::sleep(EPOCH);
                clock.increment_epoch();
            }
        })?;
        Ok(Self { engine, linker })
    }
}

fn config() -> Config {
    let mut config = Config::new();
    config.consume_fuel(true).epoch_interruption(true).max_wasm_stack(STACK_BYTES);
    // These make a recording replay identically on any processor.
    config.relaxed_simd_deterministic(true).cranelift_nan_canonicalization(true);
    config
}

/// Reserves address space only. What a guest may use of it is up to its `MemoryLimiter`.
fn pool() -> PoolingAllocationConfig {
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(INSTANCES)
        .total_core_instances(INSTANCES * MAX_CORE_INSTANCES)
        .total_memories(INSTANCES)
        .total_tables(INSTANCES * 3)
        .max_core_instances_per_component(MAX_CORE_INSTANCES)
        .max_memories_per_component(4)
        .max_memories_per_module(4)
        .max_tables_per_component(16)
        .max_tables_per_module(4)
        .table_elements(1 << 16)
        .max_core_instance_size(8 << 20)
        .max_component_instance_size(16 << 20);
    pool
}
