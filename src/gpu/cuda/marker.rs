//! Work on a caller's stream. It is known by an event, since the stream is not ours to wait for:
//! the caller may put more on it, or destroy it.

use std::{ptr, sync::Arc, time::Duration};

use cudarc::driver::sys::{self as cu, CUresult};

use super::context::Context;
use crate::{
    Result,
    dma::Guard,
    error,
    gpu::{Launch, StreamHandle},
};

/// An error if `stream` is another context's, or is being captured.
///
/// # Safety
/// `stream` must be a live stream.
pub unsafe fn check_stream(context: &Context, stream: StreamHandle) -> Result<()> {
    let (stream, mut owner) = (stream.0 as cu::CUstream, ptr::null_mut());
    let mut capture = cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller vouches for the stream, and the call stores one status.
    let ask = || unsafe { cu::cuStreamIsCapturing(stream, &mut capture) };
    context.call("cuStreamIsCapturing", ask)?;
    if capture != cu::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(error!(Unsupported, "a drive cannot be used in a CUDA graph's capture")
            .with_help("the host prepares each launch and checks it, which a replay would not"));
    }
    // SAFETY: likewise, and it stores one handle.
    context.call("cuStreamGetCtx", || unsafe { cu::cuStreamGetCtx(stream, &mut owner) })?;
    if owner != context.handle {
        return Err(error!(Usage, "the stream is in another CUDA context than the drive's queues"));
    }
    Ok(())
}

pub struct Marker {
    context: Arc<Context>,
    event: cu::CUevent,
    /// What a failure is blamed on.
    name: &'static str,
    /// What the work needs until it has ended.
    needs: Option<Guard>,
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for Marker {}

impl Marker {
    /// Has `start` put work on `stream`, and marks its end.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    pub unsafe fn after(
        context: &Arc<Context>,
        stream: StreamHandle,
        name: &'static str,
        start: impl FnOnce(cu::CUstream) -> Result<Guard>,
    ) -> Result<Self> {
        let stream = stream.0 as cu::CUstream;
        let mut marker =
            Self { context: context.clone(), event: ptr::null_mut(), name, needs: None };
        let flags = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it stores one handle.
        context.call("cuEventCreate", || unsafe { cu::cuEventCreate(&mut marker.event, flags) })?;
        marker.needs = Some(start(stream)?);
        // SAFETY: the event and the stream are live.
        let record = || unsafe { cu::cuEventRecord(marker.event, stream) };
        context.call("cuEventRecord", record).inspect_err(|_| {
            // SAFETY: it takes no argument. Without the event, only this tells that the work is over.
            let _ = context.call("cuCtxSynchronize", || unsafe { cu::cuCtxSynchronize() });
        })?;
        Ok(marker)
    }
}

impl Launch for Marker {
    fn poll(&mut self) -> Result<Option<Duration>> {
        let mut ended = true;
        // SAFETY: the event is live.
        self.context.call(self.name, || match unsafe { cu::cuEventQuery(self.event) } {
            CUresult::CUDA_ERROR_NOT_READY => {
                ended = false;
                CUresult::CUDA_SUCCESS
            }
            result => result,
        })?;
        Ok(ended.then_some(Duration::ZERO))
    }

    unsafe fn precede(&mut self, stream: StreamHandle) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        self.context.call("cuStreamWaitEvent", || unsafe {
            cu::cuStreamWaitEvent(stream.0 as cu::CUstream, self.event, 0)
        })
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        if !self.event.is_null() {
            // SAFETY: it is ours, and this is its one release.
            let _ = self.context.call("cuEventDestroy", || unsafe {
                let _ = cu::cuEventSynchronize(self.event);
                cu::cuEventDestroy_v2(self.event)
            });
        }
    }
}
