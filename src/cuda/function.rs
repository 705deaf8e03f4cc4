//! Loading and launching a kernel. Every launch is checked, when it starts and when it ends.

use std::{ffi::CString, ptr, sync::Arc, time::Duration};

use cudarc::driver::sys::{self as cu, CUfunction_attribute as Attribute};

use super::{Function, Grid, Launch, Stream, Watch, context::Context, event::Event};
use crate::Result;

/// The share of a multiprocessor's most shared memory. On Hopper it holds two blocks with a `BlockQueue`.
const SHARED_PERCENT: i32 = 28;
/// A kernel with no more bytes than this in a block fits that share at any occupancy.
const LITTLE_SHARED_MEMORY: u32 = 1024;

pub struct CudaFunction {
    context: Arc<Context>,
    handle: usize,
    entry: &'static str,
    registers: u32,
    most_block_threads: u32,
}

/// A kernel's name among a context's functions.
fn key(entry: &str, defines: &[&str]) -> String {
    format!("{entry} {defines:?}")
}

impl CudaFunction {
    pub fn is_loaded(context: &Context, entry: &str, defines: &[&str]) -> bool {
        context.resources.functions.lock().contains_key(&key(entry, defines))
    }

    /// The kernel `entry` with these macros. `compile` makes its cubin, once for each context.
    pub fn load(
        context: &Arc<Context>,
        entry: &'static str,
        defines: &[&str],
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Self> {
        // The lock is not held while compiling, so that threads compile side by side.
        let image = (!Self::is_loaded(context, entry, defines)).then(compile).transpose()?;
        let (key, mut loaded) = (key(entry, defines), context.resources.functions.lock());
        if let Some(image) = image.filter(|_| !loaded.contains_key(&key)) {
            let name = CString::new(entry).expect("an identifier has no NUL");
            let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
            // SAFETY: `image` is a whole cubin, and the call stores one handle.
            context.call("cuModuleLoadData", || unsafe {
                cu::cuModuleLoadData(&mut module, image.as_ptr().cast())
            })?;
            // SAFETY: it stores one handle.
            context.call("cuModuleGetFunction", || unsafe {
                cu::cuModuleGetFunction(&mut function, module, name.as_ptr())
            })?;
            loaded.insert(key.clone(), function as usize);
        }
        let handle = loaded[&key];
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it stores one int. Asking also loads all of the kernel now: a lazy load would
            // wait for ever beside a resident kernel.
            let ask = || unsafe { cu::cuFuncGetAttribute(&mut value, which, handle as _) };
            context.call("cuFuncGetAttribute", ask).map(|()| value as u32)
        };
        let function = Self {
            context: context.clone(),
            handle,
            entry,
            registers: attribute(Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?,
            most_block_threads: attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        };
        if attribute(Attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)? > LITTLE_SHARED_MEMORY {
            function.fix_shared_memory()?;
        }
        Ok(function)
    }

    /// A multiprocessor divides its memory between L1 and shared memory only while it is idle, and a kernel
    /// runs only where it gets the share that it prefers. So a resident kernel, and one that needs shared
    /// memory beside it, both prefer the same.
    fn fix_shared_memory(&self) -> Result<()> {
        let which = Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
        // SAFETY: the function lives as long as the context.
        let set = || unsafe { cu::cuFuncSetAttribute(self.handle as _, which, SHARED_PERCENT) };
        self.context.call("cuFuncSetAttribute", set)
    }
}

pub struct Unwatched;

impl Launch for Unwatched {
    fn poll(&mut self) -> Result<Option<Duration>> {
        Ok(Some(Duration::ZERO))
    }

    unsafe fn precede(&mut self, _: Stream) -> Result<()> {
        Ok(())
    }
}

impl Function for CudaFunction {
    unsafe fn launch(
        &self,
        stream: Stream,
        grid: Grid,
        params: &[u8],
        watch: Watch,
    ) -> Result<Box<dyn Launch>> {
        let mut arguments = [params.as_ptr().cast_mut().cast()];
        let (function, on, list, none) =
            (self.handle as _, stream.0 as _, arguments.as_mut_ptr(), ptr::null_mut());
        let Grid { blocks, block_threads, resident } = grid;
        if resident {
            self.fix_shared_memory()?;
        }
        // SAFETY: the caller vouches for the stream, and for `params`, which the driver copies.
        unsafe {
            let launch = || {
                cu::cuLaunchKernel(function, blocks, 1, 1, block_threads, 1, 1, 0, on, list, none)
            };
            let enqueue = || self.context.call(self.entry, launch);
            if watch == Watch::Nothing {
                return enqueue().map(|()| Box::new(Unwatched) as _);
            }
            Event::after(&self.context, stream, self.entry, watch == Watch::Time, enqueue)
        }
    }

    fn most_block_threads(&self) -> u32 {
        self.most_block_threads
    }

    fn registers(&self) -> Option<u32> {
        Some(self.registers)
    }
}
