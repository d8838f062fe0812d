//! Owns all long-lived device memory. A dry run only adds up how much would be needed.

use std::sync::Arc;

use bytemuck::Pod;

use crate::driver::{Address, Buffer, Gpu, Pinned, Result};

/// The driver hands out memory in units of this, and packs smaller requests together.
const GRANULE: usize = 2 << 20;

pub struct Arena {
    /// None in a dry run, where addresses mean nothing.
    gpu: Option<Arc<Gpu>>,
    copy_chunk_bytes: usize,
    buffers: Vec<Buffer>,
    bytes: u64,
    /// Whether allocations go to host memory, which kernels read over the bus.
    is_on_host: bool,
    pinned: Vec<Pinned<u8>>,
    pinned_bytes: u64,
}

impl Arena {
    pub fn new(gpu: &Arc<Gpu>, copy_chunk_bytes: usize) -> Self {
        Self {
            gpu: Some(gpu.clone()),
            copy_chunk_bytes: copy_chunk_bytes.max(1),
            ..Self::dry_run()
        }
    }

    pub fn dry_run() -> Self {
        Self {
            gpu: None,
            copy_chunk_bytes: 1,
            buffers: Vec::new(),
            bytes: 0,
            is_on_host: false,
            pinned: Vec::new(),
            pinned_bytes: 0,
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.gpu.is_none()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.pinned_bytes
    }

    /// Runs `allocate`, and with `is_on_host` puts what it allocates in host memory.
    pub fn placing<T>(&mut self, is_on_host: bool, allocate: impl FnOnce(&mut Self) -> T) -> T {
        self.is_on_host = is_on_host;
        let made = allocate(self);
        self.is_on_host = false;
        made
    }

    /// Each buffer gets an allocation of its own, so that compute-sanitizer sees overruns.
    pub fn zeroed(&mut self, bytes: usize) -> Result<Address> {
        if self.is_on_host {
            self.pinned_bytes += bytes as u64;
            let Some(gpu) = &self.gpu else { return Ok(256) };
            return Ok(self.pinned.push_mut(Pinned::new(gpu, bytes)?).address());
        }
        self.bytes +=
            bytes.next_multiple_of(if bytes > GRANULE / 2 { GRANULE } else { 512 }) as u64;
        let Some(gpu) = &self.gpu else { return Ok(256) };
        let buffer = Buffer::new(gpu, bytes)?;
        let address = buffer.address;
        self.buffers.push(buffer);
        Ok(address)
    }

    pub fn write<T: Pod>(&mut self, to: Address, values: &[T]) -> Result<()> {
        let Some(gpu) = &self.gpu else { return Ok(()) };
        let bytes: &[u8] = bytemuck::cast_slice(values);
        for pinned in self.pinned.iter_mut().filter(|pinned| pinned.address() <= to) {
            let start = (to - pinned.address()) as usize;
            if let Some(target) = pinned.values().get_mut(start..start + bytes.len()) {
                target.copy_from_slice(bytes);
                return Ok(());
            }
        }
        // Packing runs on a thread pool, which may have lent this thread to another context.
        gpu.bind()?;
        let chunks = bytes.chunks(self.copy_chunk_bytes);
        chunks.enumerate().try_for_each(|(index, chunk)| {
            gpu.upload(to + (index * self.copy_chunk_bytes) as u64, chunk)
        })
    }

    pub fn copy_of<T: Pod>(&mut self, values: &[T]) -> Result<Address> {
        let address = self.zeroed(size_of_val(values))?;
        self.write(address, values)?;
        Ok(address)
    }
}
