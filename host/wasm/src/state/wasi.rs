//! WASI 0.2 for guests whose toolchains import it.
//!
//! There are no files, sockets, arguments or environment. So that a run can be replayed, clocks
//! advance a fixed amount at each read, a sleep only advances the clocks, and random bytes derive
//! from the request's seed. Standard output and standard error go to the log.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use wasmtime::Result;
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime_wasi::p2::bindings::cli::{stderr, stdout};
use wasmtime_wasi::p2::bindings::clocks::{monotonic_clock, wall_clock};
use wasmtime_wasi::p2::bindings::random::{insecure, insecure_seed, random};
use wasmtime_wasi::p2::{
    DynOutputStream, DynPollable, OutputStream, Pollable, StreamError, StreamResult,
};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView, async_trait};
use ws_core::lock;

use crate::state::State;

/// Nanoseconds that pass at each reading of a clock.
const RESOLUTION: u32 = 1000;
const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// The most bytes in one write. With the count of host calls, it bounds what the host copies.
const WRITE_BYTES: usize = 4096;

pub(crate) fn add_to_linker(linker: &mut Linker<State>) -> Result<()> {
    wasmtime_wasi::p2::add_to_linker_sync(linker)?;
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    wall_clock::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    random::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    insecure::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    insecure_seed::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    stdout::add_to_linker::<State, HasSelf<State>>(linker, |state| state)?;
    stderr::add_to_linker::<State, HasSelf<State>>(linker, |state| state)
}

pub(crate) struct Wasi {
    /// Made on first use, because most guests import no WASI.
    context: Option<Box<WasiCtx>>,
    nanos: u64,
    random: u64,
    log: Log,
}

impl Wasi {
    pub fn new(guest: Arc<str>, seed: u64, log_bytes: usize) -> Self {
        let log =
            Log(Arc::new(Mutex::new(Lines { guest, line: Vec::new(), bytes_left: log_bytes })));
        Self { context: None, nanos: 0, random: seed, log }
    }

    /// Exchanges what is left of the two logs' budgets.
    pub fn swap_logs(&self, other: &Self) {
        std::mem::swap(&mut lock(&self.log.0).bytes_left, &mut lock(&other.log.0).bytes_left);
    }

    fn now(&mut self) -> u64 {
        self.nanos = self.nanos.saturating_add(RESOLUTION.into());
        self.nanos
    }

    /// SplitMix64, spelled out so that no library's upgrade can change what a recording replays.
    fn next_random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ (self.random >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        // Each function of the library's WASI passes through here.
        self.meter.count();
        let ctx = self.wasi.context.get_or_insert_with(|| {
            let mut builder = WasiCtx::builder();
            Box::new(builder.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false).build())
        });
        WasiCtxView { ctx, table: &mut self.table }
    }
}

impl monotonic_clock::Host for State {
    fn now(&mut self) -> Result<u64> {
        self.meter.call(0).map(|()| self.wasi.now())
    }

    fn resolution(&mut self) -> Result<u64> {
        self.meter.call(0).map(|()| RESOLUTION.into())
    }

    fn subscribe_instant(&mut self, when: u64) -> Result<Resource<DynPollable>> {
        self.meter.call(0)?;
        self.wasi.nanos = self.wasi.nanos.max(when);
        let elapsed = self.table.push(Elapsed)?;
        wasmtime_wasi::p2::subscribe(&mut self.table, elapsed)
    }

    fn subscribe_duration(&mut self, duration: u64) -> Result<Resource<DynPollable>> {
        let when = self.wasi.nanos.saturating_add(duration);
        monotonic_clock::Host::subscribe_instant(self, when)
    }
}

struct Elapsed;

#[async_trait]
impl Pollable for Elapsed {
    async fn ready(&mut self) {}
}

impl wall_clock::Host for State {
    fn now(&mut self) -> Result<wall_clock::Datetime> {
        let nanos = monotonic_clock::Host::now(self)?;
        let nanoseconds = (nanos % NANOS_PER_SECOND) as u32;
        Ok(wall_clock::Datetime { seconds: nanos / NANOS_PER_SECOND, nanoseconds })
    }

    fn resolution(&mut self) -> Result<wall_clock::Datetime> {
        self.meter.call(0).map(|()| wall_clock::Datetime { seconds: 0, nanoseconds: RESOLUTION })
    }
}

impl random::Host for State {
    fn get_random_bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        let length = usize::try_from(length)?;
        self.meter.call(length)?;
        let words = std::iter::repeat_with(|| self.wasi.next_random());
        Ok(words.flat_map(u64::to_le_bytes).take(length).collect())
    }

    fn get_random_u64(&mut self) -> Result<u64> {
        self.meter.call(0).map(|()| self.wasi.next_random())
    }
}

impl insecure::Host for State {
    fn get_insecure_random_bytes(&mut self, length: u64) -> Result<Vec<u8>> {
        random::Host::get_random_bytes(self, length)
    }

    fn get_insecure_random_u64(&mut self) -> Result<u64> {
        random::Host::get_random_u64(self)
    }
}

impl insecure_seed::Host for State {
    fn insecure_seed(&mut self) -> Result<(u64, u64)> {
        self.meter.call(0).map(|()| (self.wasi.next_random(), self.wasi.next_random()))
    }
}

impl stdout::Host for State {
    fn get_stdout(&mut self) -> Result<Resource<DynOutputStream>> {
        stderr::Host::get_stderr(self)
    }
}

impl stderr::Host for State {
    fn get_stderr(&mut self) -> Result<Resource<DynOutputStream>> {
        self.meter.call(0)?;
        let stream: DynOutputStream = Box::new(self.wasi.log.clone());
        Ok(self.table.push(stream)?)
    }
}

/// An output stream that accepts every write, and logs up to the guest's limit.
#[derive(Clone)]
struct Log(Arc<Mutex<Lines>>);

struct Lines {
    guest: Arc<str>,
    line: Vec<u8>,
    bytes_left: usize,
}

impl Lines {
    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.bytes_left == 0 {
                return self.emit();
            }
            self.bytes_left -= 1;
            match byte {
                b'\n' => self.emit(),
                _ => self.line.push(byte),
            }
        }
    }

    fn emit(&mut self) {
        if self.line.is_empty() {
            return;
        }
        let line = String::from_utf8_lossy(&self.line).replace(char::is_control, " ");
        tracing::info!(guest = &*self.guest, "{line}");
        self.line.clear();
        // Charge for the time and the name that the log adds to each line.
        self.bytes_left = self.bytes_left.saturating_sub(64);
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        self.emit();
    }
}

#[async_trait]
impl Pollable for Log {
    async fn ready(&mut self) {}
}

#[async_trait]
impl OutputStream for Log {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        if bytes.len() > WRITE_BYTES {
            return Err(StreamError::trap("it wrote more at once than `check-write` permits"));
        }
        lock(&self.0).push(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(WRITE_BYTES)
    }
}
