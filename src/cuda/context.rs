//! A device's primary context or a caller's own, and errors from the driver API.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    ptr,
    sync::{Arc, OnceLock},
};

use cudarc::driver::sys::{self as cu, CUresult};
use parking_lot::Mutex;

use super::{DeviceInfo, Nvrtc, Stream};
use crate::{Error, ErrorKind, Result, error, nvme::dma::Guard};

/// Turns a failed call into an error that names it.
pub fn check(result: CUresult, call: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: it stores a pointer to a static string, or leaves it null.
    let text = unsafe {
        let _ = cu::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let out_of_memory = result == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if out_of_memory { ErrorKind::OutOfMemory } else { ErrorKind::Gpu };
    let (text, number) = (text.to_string_lossy(), result as u32);
    Err(Error::new(kind, format!("{call} failed: {text} (CUDA error {number})")))
}

/// What we make once for a context, and leave for CUDA to free with it. Making these again for each
/// drive would be slow.
#[derive(Default)]
pub struct Resources {
    /// The device, and its compute capability as in `sm_90`.
    pub device: OnceLock<Result<(DeviceInfo, u32)>>,
    pub compiler: OnceLock<Nvrtc>,
    /// For copies and fills. It waits for no other stream.
    pub copies: OnceLock<Stream>,
    /// Streams that are not leased. They are used again, since a new one may be given the hardware
    /// connection of a resident kernel.
    pub idle_streams: Mutex<Vec<Stream>>,
    /// Each `CUevent` without timing that is not in use.
    pub idle_events: Mutex<Vec<usize>>,
    /// Each loaded kernel's `CUfunction`, by its name and macros.
    pub functions: Mutex<BTreeMap<String, usize>>,
}

/// By the context's id, which unlike its handle is never reused.
static RESOURCES: Mutex<BTreeMap<u64, Arc<Resources>>> = Mutex::new(BTreeMap::new());

struct Primary(cu::CUdevice);

impl Drop for Primary {
    fn drop(&mut self) {
        // SAFETY: it matches the retain in `Context::primary`.
        let _ = unsafe { cu::cuDevicePrimaryCtxRelease_v2(self.0) };
    }
}

pub struct Context {
    pub handle: cu::CUcontext,
    pub id: u64,
    pub resources: Arc<Resources>,
    _owner: Guard,
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: and from several at once.
unsafe impl Sync for Context {}

/// The id of a context, which changes when the context is reset.
///
/// # Safety
/// `handle` must be a context, or have been one.
unsafe fn id_of(handle: cu::CUcontext) -> Result<u64> {
    type GetId = unsafe extern "C" fn(cu::CUcontext, *mut u64) -> CUresult;
    let mut id = 0;
    // SAFETY: this is the function's signature, and it stores one number. It is looked up by name, since
    // a program may have cudarc bind a version that lacks it.
    unsafe {
        let get_id = cu::culib().get::<GetId>(b"cuCtxGetId");
        let old = |_| error!(Unsupported, "NVIDIA's driver is older than CUDA 12.0");
        check(get_id.map_err(old)?(handle, &mut id), "cuCtxGetId")?;
    }
    Ok(id)
}

impl Context {
    pub fn primary(index: u32) -> Result<Arc<Self>> {
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: each call stores one handle, and `Primary` holds the retained context.
        unsafe {
            check(cu::cuDeviceGet(&mut device, index as i32), "cuDeviceGet")?;
            check(cu::cuDevicePrimaryCtxRetain(&mut handle, device), "cuDevicePrimaryCtxRetain")?;
            Self::new(handle, Box::new(Primary(device)))
        }
    }

    /// # Safety
    /// `handle` must be a context that lives for as long as `owner` does.
    pub unsafe fn new(handle: cu::CUcontext, owner: Guard) -> Result<Arc<Self>> {
        // SAFETY: the caller's promise.
        let id = unsafe { id_of(handle) }?;
        let resources = RESOURCES.lock().entry(id).or_default().clone();
        Ok(Arc::new(Self { handle, id, resources, _owner: owner }))
    }

    /// Whether the context has been neither destroyed nor reset.
    pub fn is_alive(&self) -> bool {
        // SAFETY: the handle has been a context.
        unsafe { id_of(self.handle) }.is_ok_and(|id| id == self.id)
    }

    /// The context whose memory and kernels `stream` can use. For a stream of a green context, that is the
    /// primary one.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    pub unsafe fn owner_of(&self, stream: cu::CUstream) -> Result<cu::CUcontext> {
        type GetContexts =
            unsafe extern "C" fn(cu::CUstream, *mut cu::CUcontext, *mut usize) -> CUresult;
        let (mut owner, mut green) = (ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the stream, and each call stores only its handles. The second
        // version, with this signature, is in drivers from CUDA 12.5.
        self.call("cuStreamGetCtx", || unsafe {
            static SECOND: OnceLock<Option<GetContexts>> = OnceLock::new();
            match SECOND
                .get_or_init(|| cu::culib().get(b"cuStreamGetCtx_v2").ok().map(|found| *found))
            {
                Some(get_contexts) => get_contexts(stream, &mut owner, &mut green),
                None => cu::cuStreamGetCtx(stream, &mut owner),
            }
        })?;
        Ok(owner)
    }

    pub fn new_stream(&self) -> Result<Stream> {
        let (mut stream, flags) = (ptr::null_mut(), cu::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: it stores one handle.
        self.call("cuStreamCreate", || unsafe { cu::cuStreamCreate(&mut stream, flags as u32) })?;
        Ok(Stream(stream as usize))
    }

    /// Makes `call` with this context current, and leaves the thread's own as it was. A CUDA graph
    /// that someone is capturing meanwhile is not disturbed.
    pub fn call(&self, name: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        let mut mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        let mut current = ptr::null_mut();
        // SAFETY: we hold a reference to the context, and the other two calls each store one value.
        unsafe {
            let _ = cu::cuCtxGetCurrent(&mut current);
            if current != self.handle {
                check(cu::cuCtxPushCurrent_v2(self.handle), name)?;
            }
            let _ = cu::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        let result = call();
        // SAFETY: they undo the calls above, and each stores one value.
        unsafe {
            let _ = cu::cuThreadExchangeStreamCaptureMode(&mut mode);
            if current != self.handle {
                let _ = cu::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
        }
        check(result, name)
    }
}
