//! A device's primary context or a caller's own, and errors from the driver API.

use std::{ffi::CStr, ptr, sync::Arc};

use cudarc::driver::sys::{self as cu, CUresult};

use super::resident::Residents;
use crate::{Error, ErrorKind, Result, dma::Guard};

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

pub struct Context {
    pub device: cu::CUdevice,
    pub handle: cu::CUcontext,
    /// What keeps a caller's context alive. Without it, we have retained the primary one.
    owner: Option<Guard>,
    /// Neither waits for the other, or for the default stream.
    pub copies: cu::CUstream,
    pub kernels: cu::CUstream,
    pub residents: Residents,
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: and from several at once.
unsafe impl Sync for Context {}

impl Context {
    pub fn retain(index: u32) -> Result<Arc<Self>> {
        let (mut device, mut handle) = (0, ptr::null_mut());
        // SAFETY: each call stores one handle.
        unsafe {
            check(cu::cuDeviceGet(&mut device, index as i32), "cuDeviceGet")?;
            check(cu::cuDevicePrimaryCtxRetain(&mut handle, device), "cuDevicePrimaryCtxRetain")?;
        }
        Self::new(device, handle, None)
    }

    /// # Safety
    /// `handle` must be a context that lives for as long as `owner` does.
    pub unsafe fn borrow(handle: cu::CUcontext, owner: Guard) -> Result<Arc<Self>> {
        let mut device = 0;
        // SAFETY: the caller vouches for the context, and the other two calls store one handle.
        unsafe {
            check(cu::cuCtxPushCurrent_v2(handle), "cuCtxPushCurrent")?;
            let result = cu::cuCtxGetDevice(&mut device);
            let _ = cu::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            check(result, "cuCtxGetDevice")?;
        }
        Self::new(device, handle, Some(owner))
    }

    fn new(device: cu::CUdevice, handle: cu::CUcontext, owner: Option<Guard>) -> Result<Arc<Self>> {
        let null = ptr::null_mut();
        let mut context = Self {
            device,
            handle,
            owner,
            copies: null,
            kernels: null,
            residents: Residents::default(),
        };
        context.copies = context.new_stream()?;
        context.kernels = context.new_stream()?;
        Ok(Arc::new(context))
    }

    pub fn new_stream(&self) -> Result<cu::CUstream> {
        let (mut stream, flags) = (ptr::null_mut(), cu::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: it stores one handle.
        self.call("cuStreamCreate", || unsafe { cu::cuStreamCreate(&mut stream, flags as u32) })?;
        Ok(stream)
    }

    /// Makes `call` with this context current, and leaves the thread's own as it was.
    pub fn call(&self, name: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        // SAFETY: we hold a reference to the context.
        check(unsafe { cu::cuCtxPushCurrent_v2(self.handle) }, name)?;
        let result = call();
        // SAFETY: it pops what was just pushed, and stores one handle.
        let _ = unsafe { cu::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        check(result, name)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        for stream in [self.copies, self.kernels].into_iter().chain(self.residents.streams()) {
            if !stream.is_null() {
                // SAFETY: it is ours, and whatever used it held this context.
                let _ = self.call("cuStreamDestroy", || unsafe { cu::cuStreamDestroy_v2(stream) });
            }
        }
        if self.owner.is_none() {
            // SAFETY: it matches the retain.
            let _ = unsafe { cu::cuDevicePrimaryCtxRelease_v2(self.device) };
        }
    }
}
