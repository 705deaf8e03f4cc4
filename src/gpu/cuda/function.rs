//! Loading and launching a kernel. Every launch is checked, when it starts and when it ends.

use std::{ffi::CString, ptr, sync::Arc, time::Duration};

use cudarc::driver::{
    result::event,
    sys::{self as cu, CUresult},
};

use super::{context::Context, marker::Marker};
use crate::{
    Result,
    dma::Guard,
    gpu::{Function, Grid, Launch, StreamHandle},
};

struct Module {
    context: Arc<Context>,
    handle: cu::CUmodule,
    function: cu::CUfunction,
    entry: &'static str,
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: and from several at once.
unsafe impl Sync for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is ours, and each launch held it until its kernel ended.
        let _ = self.context.call("cuModuleUnload", || unsafe { cu::cuModuleUnload(self.handle) });
    }
}

pub struct CudaFunction {
    module: Arc<Module>,
    registers: u32,
}

impl CudaFunction {
    /// Loads all of the kernel now: a lazy load would wait for ever beside a resident kernel.
    pub fn load(context: &Arc<Context>, image: &[u8], entry: &'static str) -> Result<Self> {
        let mut handle = ptr::null_mut();
        // SAFETY: `image` is a whole cubin, and the call stores one handle.
        context.call("cuModuleLoadData", || unsafe {
            cu::cuModuleLoadData(&mut handle, image.as_ptr().cast())
        })?;
        let mut module =
            Module { context: context.clone(), handle, function: ptr::null_mut(), entry };
        let name = CString::new(entry).expect("an identifier has no NUL");
        // SAFETY: it stores one handle.
        context.call("cuModuleGetFunction", || unsafe {
            cu::cuModuleGetFunction(&mut module.function, handle, name.as_ptr())
        })?;
        let (mut registers, which) = (0, cu::CUfunction_attribute::CU_FUNC_ATTRIBUTE_NUM_REGS);
        // SAFETY: it stores one int.
        context.call("cuFuncGetAttribute", || unsafe {
            cu::cuFuncGetAttribute(&mut registers, which, module.function)
        })?;
        Ok(Self { module: Arc::new(module), registers: registers as u32 })
    }

    /// # Safety
    /// As for [`Function::enqueue`].
    unsafe fn start(&self, stream: cu::CUstream, grid: Grid, params: &[u8]) -> Result<()> {
        let Module { context, function, entry, .. } = &*self.module;
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        // SAFETY: the caller vouches for `params`, which the driver copies before it returns.
        context.call(&format!("launching {entry}"), || unsafe {
            let (blocks, threads, arguments) =
                (grid.blocks, grid.block_threads, arguments.as_mut_ptr());
            cu::cuLaunchKernel(
                *function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                ptr::null_mut(),
            )
        })
    }
}

impl Function for CudaFunction {
    unsafe fn launch(&self, grid: Grid, params: &[u8]) -> Result<Box<dyn Launch>> {
        let context = &self.module.context;
        let stream = context.kernels;
        let mut launch =
            CudaLaunch { module: self.module.clone(), stream, events: [ptr::null_mut(); 2] };
        for event in &mut launch.events {
            // SAFETY: it stores one handle.
            context.call("cuEventCreate", || unsafe { cu::cuEventCreate(event, 0) })?;
        }
        // SAFETY: the events and the stream are live.
        let record =
            |event| context.call("cuEventRecord", || unsafe { cu::cuEventRecord(event, stream) });
        record(launch.events[0])?;
        // SAFETY: the caller's promise, and the stream is the context's.
        unsafe { self.start(stream, grid, params) }?;
        record(launch.events[1])?;
        Ok(Box::new(launch))
    }

    unsafe fn enqueue(
        &self,
        stream: StreamHandle,
        grid: Grid,
        params: &[u8],
    ) -> Result<Box<dyn Launch>> {
        let Module { context, entry, .. } = &*self.module;
        let start = |stream| {
            // SAFETY: the caller's promise.
            unsafe { self.start(stream, grid, params) }?;
            Ok(Box::new(self.module.clone()) as Guard)
        };
        // SAFETY: the caller vouches for the stream.
        Ok(Box::new(unsafe { Marker::after(context, stream, entry, start) }?))
    }

    fn registers(&self) -> Option<u32> {
        Some(self.registers)
    }
}

struct CudaLaunch {
    module: Arc<Module>,
    stream: cu::CUstream,
    /// Before and after the kernel.
    events: [cu::CUevent; 2],
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for CudaLaunch {}

impl Launch for CudaLaunch {
    fn poll(&mut self) -> Result<Option<Duration>> {
        let ([start, end], mut milliseconds) = (self.events, None);
        // SAFETY: both events are live and recorded.
        let query = || unsafe {
            match cu::cuEventQuery(end) {
                CUresult::CUDA_ERROR_NOT_READY => CUresult::CUDA_SUCCESS,
                // The driver's own function has another name from CUDA 13.
                CUresult::CUDA_SUCCESS => match event::elapsed(start, end) {
                    Ok(time) => {
                        milliseconds = Some(time);
                        CUresult::CUDA_SUCCESS
                    }
                    Err(failure) => failure.0,
                },
                failure => failure,
            }
        };
        self.module.context.call(self.module.entry, query)?;
        Ok(milliseconds.map(|time| Duration::from_secs_f64(f64::from(time.max(0.0)) / 1e3)))
    }
}

impl Drop for CudaLaunch {
    fn drop(&mut self) {
        let context = &self.module.context;
        // SAFETY: the stream lives as long as the context.
        let _ =
            context.call("cuStreamSynchronize", || unsafe { cu::cuStreamSynchronize(self.stream) });
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: it is ours, and this is its one release.
            let _ = context.call("cuEventDestroy", || unsafe { cu::cuEventDestroy_v2(event) });
        }
    }
}
