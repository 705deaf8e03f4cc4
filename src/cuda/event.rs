//! Work on a stream, known by an event. The stream is not ours to wait for: its owner may put more
//! on it, or destroy it.

use std::{ptr, sync::Arc, time::Duration};

use cudarc::driver::{
    result::event::elapsed,
    sys::{self as cu, CUresult},
};

use super::{Launch, Stream, context::Context};
use crate::Result;

pub struct Event {
    context: Arc<Context>,
    /// Recorded before the work, if that is timed, and after it.
    start: cu::CUevent,
    end: cu::CUevent,
    /// What a failure is blamed on.
    name: &'static str,
    has_ended: bool,
}

// SAFETY: the driver API's handles may be used from any thread.
unsafe impl Send for Event {}

impl Event {
    /// Has `enqueue` put work on `stream`, and marks its end.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    pub unsafe fn after(
        context: &Arc<Context>,
        stream: Stream,
        name: &'static str,
        timed: bool,
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<Box<dyn Launch>> {
        let null = ptr::null_mut();
        let mut event =
            Self { context: context.clone(), start: null, end: null, name, has_ended: false };
        let flags = if timed { 0 } else { cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32 };
        // SAFETY: it stores one handle.
        let create =
            |event| context.call("cuEventCreate", || unsafe { cu::cuEventCreate(event, flags) });
        let record = |event| {
            // SAFETY: the event is live, and the caller vouches for the stream.
            context.call("cuEventRecord", || unsafe { cu::cuEventRecord(event, stream.0 as _) })
        };
        match context.resources.idle_events.lock().pop_if(|_| !timed) {
            Some(idle) => event.end = idle as _,
            None => create(&raw mut event.end)?,
        }
        if timed {
            create(&raw mut event.start)?;
            record(event.start)?;
        }
        enqueue()?;
        record(event.end).inspect_err(|_| {
            // SAFETY: it takes no argument. Without the event, only this tells that the work is over.
            let _ = context.call("cuCtxSynchronize", || unsafe { cu::cuCtxSynchronize() });
        })?;
        Ok(Box::new(event))
    }

    /// Has each replay of the graph that `stream` is capturing record an event at this point.
    ///
    /// # Safety
    /// `stream` must be a live stream.
    pub unsafe fn in_graph(context: &Arc<Context>, stream: Stream) -> Result<Box<dyn Launch>> {
        let null = ptr::null_mut();
        let mut event = Self {
            context: context.clone(),
            start: null,
            end: null,
            name: "a graph",
            has_ended: false,
        };
        let untimed = cu::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it stores one handle.
        context.call("cuEventCreate", || unsafe { cu::cuEventCreate(&mut event.end, untimed) })?;
        let external = cu::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: the event is live, and the caller vouches for the stream.
        context.call("cuEventRecordWithFlags", || unsafe {
            cu::cuEventRecordWithFlags(event.end, stream.0 as _, external)
        })?;
        Ok(Box::new(event))
    }
}

impl Launch for Event {
    fn poll(&mut self) -> Result<Option<Duration>> {
        let mut milliseconds = None;
        // SAFETY: the events are live and recorded.
        self.context.call(self.name, || unsafe {
            let time = match cu::cuEventQuery(self.end) {
                CUresult::CUDA_ERROR_NOT_READY => return CUresult::CUDA_SUCCESS,
                CUresult::CUDA_SUCCESS if self.start.is_null() => Ok(0.0),
                // cudarc's wrapper, since the driver's function has another name from CUDA 13.
                CUresult::CUDA_SUCCESS => elapsed(self.start, self.end),
                failure => return failure,
            };
            milliseconds = time.ok();
            time.map_or_else(|failure| failure.0, |_| CUresult::CUDA_SUCCESS)
        })?;
        self.has_ended = milliseconds.is_some();
        Ok(milliseconds.map(|time| Duration::from_secs_f64(f64::from(time.max(0.0)) / 1e3)))
    }

    unsafe fn precede(&mut self, stream: Stream) -> Result<()> {
        // SAFETY: the event is live, and the caller vouches for the stream.
        self.context.call("cuStreamWaitEvent", || unsafe {
            cu::cuStreamWaitEvent(stream.0 as _, self.end, 0)
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if self.has_ended && self.start.is_null() {
            return self.context.resources.idle_events.lock().push(self.end as usize);
        }
        for event in [self.end, self.start].into_iter().filter(|event| !event.is_null()) {
            // SAFETY: it is ours, and this is its one release.
            let _ = self.context.call("cuEventDestroy", || unsafe {
                let _ = cu::cuEventSynchronize(event);
                cu::cuEventDestroy_v2(event)
            });
        }
    }
}
