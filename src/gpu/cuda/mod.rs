//! A CUDA GPU, through the driver API. The driver is loaded when it is first wanted, so a program
//! starts on a machine that has none.

mod cache;
mod context;
mod function;
mod locate;
mod marker;
mod nvrtc;
mod resident;

use std::{
    collections::HashMap,
    ffi::CStr,
    ptr,
    sync::{Arc, OnceLock, Weak},
};

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute, CUresult};
use parking_lot::Mutex;

use self::{
    context::{Context, check},
    function::CudaFunction,
    marker::Marker,
    nvrtc::Source,
};
pub use self::{
    locate::search_packages,
    nvrtc::{Compiled, Nvrtc},
    resident::CONNECTIONS,
};
use super::{Device, DeviceInfo, Function, Launch, Program, Shared, StreamHandle};
use crate::{
    Result,
    dma::{Capacity, Guard, HostMemory},
    error,
    units::Bytes,
};

/// How many GPUs there are, or why CUDA does not work here.
pub fn count() -> Result<u32> {
    // SAFETY: it loads NVIDIA's driver library, whose initialisers are fit to run.
    if !unsafe { cu::is_culib_present() } {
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

struct Registration {
    context: Arc<Context>,
    memory: Arc<HostMemory>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let start = self.memory.pointer(0, 0).cast();
        // SAFETY: it was registered at this address, and is still mapped.
        let _ =
            self.context.call("cuMemHostUnregister", || unsafe { cu::cuMemHostUnregister(start) });
    }
}

/// CUDA registers a range once for the whole process, so its users share the registration.
static REGISTERED: Mutex<Option<HashMap<u64, Weak<Registration>>>> = Mutex::new(None);

/// One GPU, in its primary context or in a caller's.
pub struct CudaDevice {
    context: Arc<Context>,
    info: DeviceInfo,
    /// The compute capability, as in `sm_90`.
    architecture: u32,
    compiler: OnceLock<Result<Nvrtc>>,
}

impl CudaDevice {
    /// Opens the GPU with this index.
    pub fn open(index: u32) -> Result<Arc<dyn Device>> {
        let count = count().map_err(|error| error.context(format!("cannot open GPU {index}")))?;
        if index >= count {
            return Err(error!(Unsupported, "there is no GPU {index}: CUDA finds {count}"));
        }
        Ok(Arc::new(Self::new(Context::retain(index)?)?))
    }

    /// The GPU of a caller's context, in that context.
    ///
    /// # Safety
    /// `context` must live for as long as `owner` does.
    pub unsafe fn in_context(context: cu::CUcontext, owner: Guard) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Context::borrow(context, owner) }?)
    }

    /// The GPU of this thread's context. Without one it is GPU 0, as for CUDA's runtime.
    ///
    /// # Safety
    /// That context must outlive the device and all that is made on it.
    pub unsafe fn current() -> Result<Arc<dyn Device>> {
        let mut context = ptr::null_mut();
        if count().is_ok_and(|count| count > 0) {
            // SAFETY: it stores one handle.
            check(unsafe { cu::cuCtxGetCurrent(&mut context) }, "cuCtxGetCurrent")?;
        }
        if context.is_null() {
            return Self::open(0);
        }
        // SAFETY: the caller's promise.
        Ok(Arc::new(unsafe { Self::in_context(context, Box::new(())) }?))
    }

    /// Native code for this GPU, from source that may include the device header.
    pub fn compile(&self, text: &str) -> Result<Vec<u8>> {
        self.native_code(Source { name: "source", text, headers: &[] }, &[])
    }

    fn native_code(&self, source: Source<'_>, defines: &[&str]) -> Result<Vec<u8>> {
        let compiler = self.compiler.get_or_init(|| {
            let mut version = 0;
            // SAFETY: it stores one int.
            check(unsafe { cu::cuDriverGetVersion(&mut version) }, "cuDriverGetVersion")?;
            locate::find(self.architecture, version as u32 / 1000)
        });
        let compiler = compiler.as_ref().map_err(Clone::clone)?;
        cache::native_code(compiler, source, self.architecture, defines)
    }

    fn new(context: Arc<Context>) -> Result<Self> {
        // CUDA's handle of a device is its index.
        let (device, index) = (context.device, context.device as u32);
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
            name: text("cuDeviceGetName", cu::cuDeviceGetName)?,
            pci_address: Some(text("cuDeviceGetPCIBusId", cu::cuDeviceGetPCIBusId)?.to_lowercase()),
            resident_threads: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
                * attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
            peer_dma: attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
            orders_peer_writes: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING,
            ) != 0,
            watchdog: attribute(Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) != 0,
            simulated_time: false,
        }
        .pretending();
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        if architecture < 70 {
            let name = &info.name;
            return Err(error!(
                Unsupported,
                "GPU {index} ({name}) is sm_{architecture}; sm_70 is the least"
            ));
        }
        Ok(Self { context, info, architecture, compiler: OnceLock::new() })
    }

    fn register(&self, memory: &Arc<HostMemory>, flags: u32) -> Result<Shared> {
        let (start, bytes) = (memory.pointer(0, 0).cast(), memory.bytes());
        let mut registered = REGISTERED.lock();
        let registered = registered.get_or_insert_default();
        registered.retain(|_, registration| registration.strong_count() > 0);
        let registration = match registered.get(&memory.address()).and_then(Weak::upgrade) {
            Some(registration) => registration,
            None => {
                let flags =
                    flags | cu::CU_MEMHOSTREGISTER_DEVICEMAP | cu::CU_MEMHOSTREGISTER_PORTABLE;
                // SAFETY: the range is mapped, and the registration keeps it so.
                self.context.call("cuMemHostRegister", || unsafe {
                    cu::cuMemHostRegister_v2(start, bytes as usize, flags)
                })?;
                Arc::new(Registration { context: self.context.clone(), memory: memory.clone() })
            }
        };
        registered.insert(memory.address(), Arc::downgrade(&registration));
        let mut address = 0;
        // SAFETY: it stores one address.
        self.context.call("cuMemHostGetDevicePointer", || unsafe {
            cu::cuMemHostGetDevicePointer_v2(&mut address, start, 0)
        })?;
        Ok(Shared { address, guard: Box::new(registration) })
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
        let stream = self.context.copies;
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

    fn share(&self, memory: &Arc<HostMemory>) -> Result<Shared> {
        let what = || format!("cannot pin {} of host memory for the GPU", Bytes(memory.bytes()));
        self.register(memory, 0).map_err(|error| error.context(what()))
    }

    fn share_registers(&self, registers: &Arc<HostMemory>) -> Result<Shared> {
        self.register(registers, cu::CU_MEMHOSTREGISTER_IOMEMORY).map_err(|error| {
            error!(Unsupported, "the GPU may not write the drive's doorbells: {}", error.message())
                .with_help("run with CAP_SYS_ADMIN, or load nvidia.ko with NVreg_RegistryDwords=\"PeerMappingOverride=1;\"")
        })
    }

    unsafe fn upload(&self, address: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for `address`, and `from` outlives the wait.
        self.transfer("cuMemcpyHtoD", from.len() as u64, |stream| unsafe {
            cu::cuMemcpyHtoDAsync_v2(address, from.as_ptr().cast(), from.len(), stream)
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
        let image = self.native_code(program.into(), defines)?;
        Ok(Box::new(CudaFunction::load(&self.context, &image, program.entry)?))
    }

    fn resident_stream(&self) -> Result<(StreamHandle, Guard)> {
        resident::lease(&self.context)
    }

    unsafe fn check_stream(&self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { marker::check_stream(&self.context, stream) }
    }

    unsafe fn mark(&self, stream: StreamHandle) -> Result<Box<dyn Launch>> {
        let nothing = |_| Ok(Box::new(()) as Guard);
        // SAFETY: the caller vouches for the stream.
        Ok(Box::new(unsafe { Marker::after(&self.context, stream, "a kernel", nothing) }?))
    }
}
