//! The few driver calls that the backend needs, with owners that free what they hold.
//!
//! cudarc's safe layer has no launch attributes and tracks every buffer with events, which costs
//! more than a small kernel takes; so this uses its raw bindings.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::result::device;
use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute,
};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};
use ws_core::BackendError;

use crate::source::{Chip, Launch};

pub type Result<T> = std::result::Result<T, BackendError>;

/// An address in device memory; 0 is null.
pub type Address = u64;

fn failure(error: DriverError) -> BackendError {
    BackendError::Device(error.to_string())
}

fn check(status: sys::CUresult) -> Result<()> {
    status.result().map_err(failure)
}

fn upload_on<T: Pod>(stream: &CudaStream, to: Address, values: &[T]) -> Result<()> {
    let (from, bytes) = (values.as_ptr().cast(), size_of_val(values));
    // SAFETY: the source is a live slice; the driver checks the device range.
    check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from, bytes, stream.cu_stream()) })
}

/// How many GPUs the driver lists. The error says what is missing.
pub fn device_count() -> Result<usize> {
    // SAFETY: loading the driver's library runs only its own initialisers.
    if !unsafe { sys::is_culib_present() } {
        return Err(BackendError::Unavailable(
            "the NVIDIA driver (libcuda) is not installed".into(),
        ));
    }
    CudaContext::device_count().map(|count| count as usize).map_err(|error| {
        BackendError::Unavailable(format!("the NVIDIA driver did not start: {error}"))
    })
}

/// What is known about a GPU before any of its memory is taken.
pub struct Identity {
    pub name: String,
    /// Compute capability, as in 90.
    pub sm: u32,
    /// The newest CUDA that the driver supports, as in 13000.
    pub driver_version: i32,
}

pub fn identify(ordinal: usize) -> Result<Identity> {
    let count = device_count()?;
    if ordinal >= count {
        return Err(BackendError::Unavailable(format!(
            "there is no cuda:{ordinal}: found {count} CUDA devices"
        )));
    }
    let device = device::get(ordinal as i32).map_err(failure)?;
    // SAFETY: the driver has just given this handle.
    let attribute = |which| unsafe { device::get_attribute(device, which) }.map_err(failure);
    let sm = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
        + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let mut driver_version = 0;
    // SAFETY: the pointer is to a live integer.
    check(unsafe { sys::cuDriverGetVersion(&mut driver_version) })?;
    Ok(Identity { name: device::get_name(device).map_err(failure)?, sm: sm as u32, driver_version })
}

/// One device and its stream of work. Every method but `bind` needs the thread to be bound.
pub struct Gpu {
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    /// For copies that need not wait for that work.
    side: Arc<CudaStream>,
    pub chip: Chip,
    pub name: String,
    /// As in 13000.
    pub driver_version: i32,
}

impl Gpu {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        let Identity { name, sm, driver_version } = identify(ordinal)?;
        let context = CudaContext::new(ordinal).map_err(failure)?;
        let attribute = |which| context.attribute(which).map_err(failure);
        let chip = Chip {
            sm,
            hopper: sm == 90,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            shared_bytes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )? as usize,
        };
        let stream = context.new_stream().map_err(failure)?;
        let side = context.new_stream().map_err(failure)?;
        Ok(Arc::new(Self { context, stream, side, chip, name, driver_version }))
    }

    pub fn bind(&self) -> Result<()> {
        self.context.bind_to_thread().map_err(failure)
    }

    pub fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    fn stream(&self) -> sys::CUstream {
        self.stream.cu_stream()
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (free, total) = cudarc::driver::result::mem_get_info().map_err(failure)?;
        Ok((free as u64, total as u64))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamSynchronize(self.stream()) })
    }

    /// Queues a copy. Pageable memory is read before this returns; a [`Pinned`] buffer must stay
    /// unchanged until the stream is synchronised.
    pub fn upload<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        upload_on(&self.stream, to, values)
    }

    /// Starts a copy at once, beside the queued work, which must not touch its target.
    pub fn upload_aside<T: Pod>(&self, to: Address, values: &[T]) -> Result<()> {
        upload_on(&self.side, to, values)
    }

    /// Waits for those copies.
    pub fn synchronize_aside(&self) -> Result<()> {
        self.side.synchronize().map_err(failure)
    }

    /// Queues a copy from this or another device.
    pub fn copy(&self, from: Address, to: Address, bytes: usize) -> Result<()> {
        // SAFETY: both are device addresses, whose ranges the driver checks.
        check(unsafe { sys::cuMemcpyAsync(to, from, bytes, self.stream()) })
    }

    /// Copies once all queued work is done.
    pub fn download<T: Pod>(&self, from: Address, values: &mut [T]) -> Result<()> {
        // SAFETY: the target is a slice of plain data that stays borrowed until the copy is done.
        check(unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                values.as_mut_ptr().cast(),
                from,
                size_of_val(values),
                self.stream(),
            )
        })?;
        self.synchronize()
    }

    /// Queues a kernel. With `overlap`, it may start before its predecessor ends.
    pub fn launch(
        &self,
        function: &Function,
        launch: &Launch,
        overlap: bool,
        mut stamp: Address,
    ) -> Result<()> {
        // SAFETY: the attribute is plain data, for which zero is a valid value.
        let mut attribute: sys::CUlaunchAttribute = unsafe { std::mem::zeroed() };
        attribute.id =
            sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attribute.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.kernel.shared_bytes as u32,
            hStream: self.stream(),
            attrs: &mut attribute,
            // Graphs support programmatic dependent launch from CUDA 12.3 on.
            numAttrs: u32::from(overlap && self.chip.sm >= 90 && self.driver_version >= 12030),
        };
        let mut parameters =
            [launch.args.as_ptr().cast_mut().cast::<c_void>(), (&raw mut stamp).cast()];
        // SAFETY: every kernel takes its argument struct and a stamp; `pass` builds that struct
        // from buffers that outlive the stream's work. The driver copies the parameters.
        check(unsafe {
            sys::cuLaunchKernelEx(&config, function.function, parameters.as_mut_ptr(), null_mut())
        })
    }

    /// Records what `work` queues, instead of running it.
    pub fn capture(self: &Arc<Self>, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is alive; capture always ends; the graph is destroyed once, after use.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(self.stream(), mode))?;
            let queued = work();
            check(sys::cuStreamEndCapture(self.stream(), &mut graph))?;
            let made = queued
                .and_then(|()| check(sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            sys::cuGraphDestroy(graph);
            made?;
        }
        Ok(Graph { gpu: self.clone(), executable })
    }

    /// Frees something once nothing queued can use it. Errors here cannot be acted on.
    fn free(&self, free: impl FnOnce() -> sys::CUresult) {
        let _ = self.bind().and_then(|()| self.synchronize());
        free();
    }
}

/// Zeroed device memory, aligned to 256 bytes.
pub struct Buffer {
    gpu: Arc<Gpu>,
    pub address: Address,
    pub bytes: usize,
}

impl Buffer {
    pub fn new(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        let (bytes, mut address) = (bytes.max(1), 0);
        // SAFETY: the pointer is to a live integer.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let available = gpu.memory()?.0;
                return Err(BackendError::OutOfMemory {
                    what: "further buffers".into(),
                    needed: bytes as u64,
                    available,
                });
            }
            status => check(status)?,
        }
        let buffer = Self { gpu: gpu.clone(), address, bytes };
        // SAFETY: the range was just allocated.
        check(unsafe { sys::cuMemsetD8Async(address, 0, bytes, gpu.side.cu_stream()) })?;
        gpu.synchronize_aside().map(|()| buffer)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation.
        self.gpu.free(|| unsafe { sys::cuMemFree_v2(self.address) });
    }
}

/// Zeroed host memory that kernels can address too.
pub struct Pinned<T> {
    gpu: Arc<Gpu>,
    pointer: *mut T,
    length: usize,
}

// SAFETY: it owns its memory, which is tied to no thread.
unsafe impl<T: Send> Send for Pinned<T> {}

impl<T: Pod> Pinned<T> {
    pub fn new(gpu: &Arc<Gpu>, length: usize) -> Result<Self> {
        let (bytes, mut pointer) = ((length * size_of::<T>()).max(1), null_mut());
        // SAFETY: the memory is written only after it has been allocated, and within its size.
        unsafe {
            sys::cuMemHostAlloc(&mut pointer, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)
                .result()
                .map_err(|error| {
                    BackendError::Device(format!(
                        "cannot pin {bytes} bytes of host memory: {error}"
                    ))
                })?;
            pointer.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { gpu: gpu.clone(), pointer: pointer.cast(), length })
    }

    /// The device address, which under unified addressing is the host pointer.
    pub fn address(&self) -> Address {
        self.pointer as Address
    }

    /// The contents. Use them only while no queued work touches this memory.
    pub fn values(&mut self) -> &mut [T] {
        // SAFETY: the memory is page-aligned, initialised plain data of this length, and borrowed
        // with `self`.
        unsafe { std::slice::from_raw_parts_mut(self.pointer, self.length) }
    }
}

impl<T> Drop for Pinned<T> {
    fn drop(&mut self) {
        // SAFETY: this owns the allocation.
        self.gpu.free(|| unsafe { sys::cuMemFreeHost(self.pointer.cast()) });
    }
}

/// A point in a GPU's stream that the host can wait for.
pub struct Event {
    gpu: Arc<Gpu>,
    event: CudaEvent,
}

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), event: gpu.context.new_event(None).map_err(failure)? })
    }

    /// Moves it to the end of the queued work.
    pub fn record(&self) -> Result<()> {
        self.event.record(&self.gpu.stream).map_err(failure)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.event.synchronize().map_err(failure)
    }
}

/// A loaded kernel.
pub struct Function {
    gpu: Arc<Gpu>,
    module: sys::CUmodule,
    function: sys::CUfunction,
}

// SAFETY: the driver's handles may be used from any bound thread.
unsafe impl Send for Function {}

impl Function {
    /// Loads the function `kernel` from machine code.
    pub fn load(gpu: &Arc<Gpu>, cubin: &[u8], shared_bytes: usize) -> Result<Self> {
        const NAME: &CStr = c"kernel";
        let mut module = null_mut();
        // SAFETY: the image is NVRTC's own output, and the pointers are to live values.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            let mut loaded = Self { gpu: gpu.clone(), module, function: null_mut() };
            check(sys::cuModuleGetFunction(&mut loaded.function, module, NAME.as_ptr()))?;
            let limit = FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            check(sys::cuFuncSetAttribute(loaded.function, limit, shared_bytes as i32))?;
            Ok(loaded)
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: this owns the module.
        self.gpu.free(|| unsafe { sys::cuModuleUnload(self.module) });
    }
}

/// Launches that are replayed as one.
pub struct Graph {
    gpu: Arc<Gpu>,
    executable: sys::CUgraphExec,
}

// SAFETY: the driver's handles may be used from any bound thread.
unsafe impl Send for Graph {}

impl Graph {
    pub fn launch(&self) -> Result<()> {
        // SAFETY: the graph is alive, and its owner keeps its kernels and buffers alive.
        check(unsafe { sys::cuGraphLaunch(self.executable, self.gpu.stream()) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this owns the graph.
        self.gpu.free(|| unsafe { sys::cuGraphExecDestroy(self.executable) });
    }
}
