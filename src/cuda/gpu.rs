//! A CUDA GPU, through the driver API.

use std::{
    ffi::CStr,
    ops::Range,
    os::fd::{FromRawFd, OwnedFd},
    ptr,
    sync::{Arc, LazyLock},
};

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute, CUresult};

use super::{
    Device, DeviceInfo, Function, Launch, Program, Shared, Stream, cache,
    context::{Context, check},
    event::Event,
    function::{CudaFunction, Unwatched},
    graph, locate,
    nvrtc::Source,
    registration::{
        allocate_host, can_register, explain_refused_registers, pin_in_place, register,
    },
};
use crate::{
    Result, error,
    nvme::dma::{Capacity, Guard, HostMemory},
    system::Machine,
    units::Bytes,
};

/// How many GPUs there are, or why CUDA does not work here.
pub fn count() -> Result<u32> {
    // SAFETY: it loads NVIDIA's driver library, whose initialisers are fit to run.
    static IS_INSTALLED: LazyLock<bool> = LazyLock::new(|| unsafe { cu::is_culib_present() });
    if !*IS_INSTALLED {
        return Err(error!(Unsupported, "NVIDIA's driver (libcuda.so.1) is not installed"));
    }
    // SAFETY: the library is there, and the call takes no pointer.
    match unsafe { cu::cuInit(0) } {
        CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
        result => check(result, "cuInit")?,
    }
    let mut count = 0;
    // SAFETY: it stores one int.
    check(unsafe { cu::cuDeviceGetCount(&mut count) }, "cuDeviceGetCount")?;
    Ok(count as u32)
}

struct Allocation(Arc<Context>, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it came from cuMemAlloc, and this is its one release.
        let _ = self.0.call("cuMemFree", || unsafe { cu::cuMemFree_v2(self.1) });
    }
}

struct StreamLease(Arc<Context>, Stream);

impl Drop for StreamLease {
    fn drop(&mut self) {
        self.0.resources.idle_streams.lock().push(self.1);
    }
}

/// One GPU, in its primary context or in a caller's.
pub struct CudaDevice {
    context: Arc<Context>,
    /// What it is. Tests may make it a lesser GPU.
    pub info: DeviceInfo,
    /// The compute capability, as in `sm_90`.
    architecture: u32,
    copies: Stream,
}

impl CudaDevice {
    /// Opens the GPU with this index.
    pub fn open(index: u32) -> Result<Self> {
        let count = count().map_err(|error| error.context(format!("cannot open GPU {index}")))?;
        if index >= count {
            return Err(error!(Unsupported, "there is no GPU {index}: CUDA finds {count}"));
        }
        Self::new(Context::primary(index)?)
    }

    /// The GPU of a caller's context, in that context.
    ///
    /// # Safety
    /// `context` must live for as long as `owner` does.
    pub unsafe fn in_context(context: cu::CUcontext, owner: Guard) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Context::new(context, owner) }?)
    }

    /// The GPU of this thread's context. Without one it is GPU 0, as for CUDA's runtime.
    ///
    /// # Safety
    /// That context must outlive the device and all that is made on it.
    pub unsafe fn current() -> Result<Self> {
        let mut context = ptr::null_mut();
        if count().is_ok_and(|count| count > 0) {
            // SAFETY: it stores one handle.
            check(unsafe { cu::cuCtxGetCurrent(&mut context) }, "cuCtxGetCurrent")?;
        }
        if context.is_null() {
            return Self::open(0);
        }
        // SAFETY: the caller's promise.
        unsafe { Self::in_context(context, Box::new(())) }
    }

    /// Native code for this GPU, from source that may include the device header.
    pub fn compile(&self, text: &str) -> Result<Vec<u8>> {
        self.native_code(Source { name: "source", text, headers: &[] }, &[])
    }

    fn native_code(&self, source: Source<'_>, defines: &[&str]) -> Result<Vec<u8>> {
        let found = &self.context.resources.compiler;
        let compiler = match found.get() {
            Some(compiler) => compiler,
            None => {
                let mut version = 0;
                // SAFETY: it stores one int.
                check(unsafe { cu::cuDriverGetVersion(&mut version) }, "cuDriverGetVersion")?;
                let compiler = locate::find(self.architecture, version as u32 / 1000)?;
                found.get_or_init(|| compiler)
            }
        };
        let target = locate::target(compiler.architectures(), self.architecture);
        cache::native_code(compiler, source, target.unwrap_or(self.architecture), defines)
    }

    fn new(context: Arc<Context>) -> Result<Self> {
        let resources = &context.resources;
        let (info, architecture) =
            resources.device.get_or_init(|| Self::identify(&context)).clone()?;
        let copies = resources.copies.get().copied().map_or_else(|| context.new_stream(), Ok)?;
        Ok(Self { info, architecture, copies: *resources.copies.get_or_init(|| copies), context })
    }

    fn identify(context: &Context) -> Result<(DeviceInfo, u32)> {
        let mut device = 0;
        // SAFETY: it stores one handle.
        context.call("cuCtxGetDevice", || unsafe { cu::cuCtxGetDevice(&mut device) })?;
        // CUDA's handle of a device is its index.
        let index = device as u32;
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it stores one int. An attribute that the driver lacks stays zero.
            let _ = unsafe { cu::cuDeviceGetAttribute(&mut value, which, device) };
            value as u32
        };
        let text = |name, get: unsafe fn(*mut libc::c_char, i32, cu::CUdevice) -> CUresult| {
            let mut bytes = [0u8; 256];
            // SAFETY: it stores a string of at most the given length, so a terminator remains.
            check(unsafe { get(bytes.as_mut_ptr().cast(), 255, device) }, name)?;
            Ok(CStr::from_bytes_until_nul(&bytes)
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned())
        };
        let info = DeviceInfo {
            index: Some(index),
            context: context.id,
            name: text("cuDeviceGetName", cu::cuDeviceGetName)?,
            pci_address: Some(text("cuDeviceGetPCIBusId", cu::cuDeviceGetPCIBusId)?.to_lowercase()),
            resident_threads: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                * attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
            peer_dma: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0
                || attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
            orders_peer_writes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
            ) != 0,
            registers_host_memory: can_register(context),
            registers_read_only: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED,
            ) != 0,
            pageable_access: attribute(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS) != 0,
            uses_host_page_tables: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
            ) != 0,
            watchdog: attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) != 0,
            simulated_time: false,
        };
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        if architecture < 70 {
            let name = &info.name;
            return Err(error!(
                Unsupported,
                "GPU {index} ({name}) is sm_{architecture}; sm_70 is the least"
            ));
        }
        Ok((info, architecture))
    }

    /// Starts a copy or fill on a stream that waits for no kernel, and waits for it.
    fn transfer(
        &self,
        name: &str,
        bytes: u64,
        start: impl FnOnce(cu::CUstream) -> CUresult,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        let stream = self.copies.0 as cu::CUstream;
        let result = self.context.call(name, || match start(stream) {
            // SAFETY: the stream lives as long as the context.
            CUresult::CUDA_SUCCESS => unsafe { cu::cuStreamSynchronize(stream) },
            failure => failure,
        });
        result.map_err(|error| {
            error.context(format!("cannot move {} on {}", Bytes(bytes), self.info.name))
        })
    }
}

impl Device for CudaDevice {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it stores two sizes.
        let ask = || unsafe { cu::cuMemGetInfo_v2(&mut free, &mut total) };
        self.context.call("cuMemGetInfo", ask)?;
        Ok(free as u64)
    }

    fn allocate(&self, capacity: Capacity) -> Result<Shared> {
        let mut address = 0;
        // SAFETY: it stores one address.
        let allocate = || unsafe { cu::cuMemAlloc_v2(&mut address, capacity.bytes() as usize) };
        if let Err(error) = self.context.call("cuMemAlloc", allocate) {
            let (name, free) = (&self.info.name, Bytes(self.free_memory()?));
            return Err(error
                .context(format!("cannot allocate {capacity} on {name}, which has {free} free")));
        }
        let guard = Box::new(Allocation(self.context.clone(), address));
        // Memory that a drive writes must not have copies still under way when they have returned.
        self.context.call("cuPointerSetAttribute", || {
            let attribute = cu::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
            // SAFETY: this attribute's value is an unsigned int.
            unsafe { cu::cuPointerSetAttribute(ptr::from_ref(&1u32).cast(), attribute, address) }
        })?;
        Ok(Shared { address, guard })
    }

    fn export(&self, address: u64, capacity: Capacity) -> Result<OwnedFd> {
        let (mut descriptor, bytes) = (-1, capacity.bytes() as usize);
        let kind = cu::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: for this kind of handle the call stores one descriptor, which is then ours.
        unsafe {
            self.context.call("cuMemGetHandleForAddressRange", || {
                cu::cuMemGetHandleForAddressRange(
                    (&raw mut descriptor).cast(),
                    address,
                    bytes,
                    kind,
                    0,
                )
            })?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    fn allocate_host(&self, capacity: Capacity) -> Result<(HostMemory, u64)> {
        allocate_host(&self.context, capacity)
    }

    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared> {
        let what = || format!("cannot pin {} of host memory for the GPU", Bytes(memory.bytes()));
        let registered =
            self.info.check_registration().and_then(|()| register(&self.context, memory, 0));
        registered.map_err(|error| error.context(what()))
    }

    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared> {
        register(&self.context, registers, cu::CU_MEMHOSTREGISTER_IOMEMORY).map_err(|error| {
            explain_refused_registers(&error, Machine::this().may_map_peer_registers())
        })
    }

    fn pin_in_place(&self, memory: &Arc<HostMemory>, range: Range<u64>) -> Result<Guard> {
        self.info.check_pins()?;
        pin_in_place(&self.context, memory, range)
    }

    unsafe fn upload(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `address`, and `from` outlives the wait.
        self.transfer("cuMemcpyHtoD", from.len() as u64, |stream| unsafe {
            cu::cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), stream)
        })
    }

    unsafe fn start_upload(&self, stream: Stream, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `address` and the stream, and keeps `from`.
        self.context.call("cuMemcpyHtoD", || unsafe {
            cu::cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), stream.0 as _)
        })
    }

    unsafe fn download(&self, address: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for `address`, and `to` outlives the wait.
        self.transfer("cuMemcpyDtoH", to.len() as u64, |stream| unsafe {
            cu::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), address, to.len(), stream)
        })
    }

    unsafe fn fill(&self, address: u64, length: u64, byte: u8) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        self.transfer("cuMemsetD8", length, |stream| unsafe {
            cu::cuMemsetD8Async(address, byte, length as usize, stream)
        })
    }

    fn load(&self, program: &Program, defines: &[&str]) -> Result<Box<dyn Function>> {
        let compile = || self.native_code(program.into(), defines);
        Ok(Box::new(CudaFunction::load(&self.context, program.entry, defines, compile)?))
    }

    fn is_loaded(&self, program: &Program, defines: &[&str]) -> bool {
        CudaFunction::is_loaded(&self.context, program.entry, defines)
    }

    fn lease_stream(&self) -> Result<(Stream, Guard)> {
        let idle = self.context.resources.idle_streams.lock().pop();
        let stream = idle.map_or_else(|| self.context.new_stream(), Ok)?;
        Ok((stream, Box::new(StreamLease(self.context.clone(), stream))))
    }

    unsafe fn check_stream(&self, stream: Stream) -> Result<bool> {
        let stream = stream.0 as cu::CUstream;
        let mut capture = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        // SAFETY: the caller vouches for the stream, and the call stores one status.
        let ask = || unsafe { cu::cuStreamIsCapturing(stream, &mut capture) };
        self.context.call("cuStreamIsCapturing", ask)?;
        if capture != cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            // The stream's context cannot be asked for now. A launch in the wrong one fails by itself.
            return Ok(true);
        }
        // SAFETY: the caller vouches for the stream.
        let owner = unsafe { self.context.owner_of(stream) }?;
        if owner != self.context.handle {
            return Err(error!(
                Usage,
                "the stream is in another CUDA context than the drive's queues"
            ));
        }
        Ok(false)
    }

    unsafe fn keep_with_graph(&self, stream: Stream, owner: Guard) -> Result<u64> {
        // SAFETY: the caller vouches for the stream.
        unsafe { graph::keep(&self.context, stream, owner) }
    }

    unsafe fn mark_replays(&self, stream: Stream) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller vouches for the stream.
        unsafe { Event::in_graph(&self.context, stream) }
    }

    unsafe fn wait_for_zero(&self, stream: Stream, address: u64) -> Result<Box<dyn Launch>> {
        let equal = cu::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_EQ as u32;
        // SAFETY: the caller's promise.
        let wait = || unsafe { cu::cuStreamWaitValue32_v2(stream.0 as _, address, 0, equal) };
        self.context.call("cuStreamWaitValue32", wait).map(|()| Box::new(Unwatched) as _)
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        self.context.call("cuCtxSynchronize", || unsafe { cu::cuCtxSynchronize() })
    }

    unsafe fn mark(&self, stream: Stream) -> Result<Box<dyn Launch>> {
        // SAFETY: the caller vouches for the stream.
        unsafe { Event::after(&self.context, stream, "a kernel", false, || Ok(())) }
    }
}
