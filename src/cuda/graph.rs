//! Tying what a captured kernel uses to the life of its CUDA graph.

use std::{ffi::c_void, ptr, thread};

use cudarc::driver::sys::{self as cu, CUresult};

use super::{Stream, context::Context};
use crate::{Result, error, nvme::dma::Guard};

/// CUDA calls this on a thread of its own, where no CUDA call is allowed. So another thread drops the
/// owner. If there is none to be had, it is kept for good.
unsafe extern "C" fn release(owner: *mut c_void) {
    let owner = owner as usize;
    // SAFETY: it came from `Box::into_raw`, and CUDA calls this once.
    let free = move || drop(unsafe { Box::from_raw(owner as *mut Guard) });
    let _ = thread::Builder::new().name("nvm-graph".into()).spawn(free);
}

/// Keeps `owner` until the graph that `stream` is capturing, and all that was instantiated from it,
/// have been destroyed and have ended. Returns the capture's id.
///
/// # Safety
/// `stream` must be a live stream.
pub unsafe fn keep(context: &Context, stream: Stream, owner: Guard) -> Result<u64> {
    type Out = *mut c_void;
    type GetInfo =
        unsafe extern "C" fn(usize, *mut u32, *mut u64, *mut cu::CUgraph, Out, Out) -> CUresult;
    let (mut status, mut id, mut graph, mut object) = (0, 0, ptr::null_mut(), ptr::null_mut());
    let (none, flags) =
        (ptr::null_mut(), cu::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
    // SAFETY: the caller vouches for the stream, and each call stores only what it is given a place
    // for. The first is looked up by name, with this signature, since cudarc binds another version of
    // it for CUDA 13. The graph takes a reference to the object before ours is released.
    unsafe {
        let get_info = cu::culib().get::<GetInfo>(b"cuStreamGetCaptureInfo_v2");
        let get_info =
            get_info.map_err(|_| error!(Unsupported, "NVIDIA's driver hides its graphs"))?;
        context.call("cuStreamGetCaptureInfo", || {
            get_info(stream.0, &mut status, &mut id, &mut graph, none, none)
        })?;
        let owner = Box::into_raw(Box::new(owner)).cast();
        context.call("cuUserObjectCreate", || {
            cu::cuUserObjectCreate(&mut object, owner, Some(release), 1, flags as u32)
        })?;
        let kept = context
            .call("cuGraphRetainUserObject", || cu::cuGraphRetainUserObject(graph, object, 1, 0));
        kept.and(context.call("cuUserObjectRelease", || cu::cuUserObjectRelease(object, 1)))?;
    }
    Ok(id)
}
