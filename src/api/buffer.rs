//! GPU memory for a drive's data, which cudarc can copy.

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys as cu};

use crate::{
    gpu::{self, sys},
    storage::ProcessBound,
};

struct Memory {
    _buffer: gpu::Buffer,
    stream: Arc<CudaStream>,
}

impl Drop for Memory {
    /// A copy that cudarc has started may still be running.
    fn drop(&mut self) {
        self.stream.context().record_err(self.stream.synchronize());
    }
}

/// GPU memory that a kernel's requests may name, from [`Queues::buffer`](crate::Queues::buffer).
///
/// cudarc takes it as bytes on the device, as in `stream.clone_dtoh(&buffer)`.
pub struct Buffer {
    _memory: ProcessBound<Memory>,
    descriptor: sys::nvm_buffer,
    stream: Arc<CudaStream>,
}

impl Buffer {
    pub(super) fn new(buffer: gpu::Buffer, stream: Arc<CudaStream>) -> Self {
        let descriptor = buffer.descriptor();
        let memory = Memory { _buffer: buffer, stream: stream.clone() };
        Self { _memory: ProcessBound::new(memory), descriptor, stream }
    }

    pub(super) fn descriptor(&self) -> sys::nvm_buffer {
        self.descriptor
    }
}

impl DeviceSlice<u8> for Buffer {
    fn len(&self) -> usize {
        self.descriptor.bytes as usize
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl DevicePtr<u8> for Buffer {
    /// Work on another stream starts after that on the buffer's own, and is waited for.
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (cu::CUdeviceptr, SyncOnDrop<'a>) {
        if stream.cu_stream() == self.stream.cu_stream() {
            return (self.descriptor.data, SyncOnDrop::Sync(None));
        }
        stream.context().record_err(stream.join(&self.stream));
        (self.descriptor.data, SyncOnDrop::sync_stream(stream))
    }
}

impl DevicePtrMut<u8> for Buffer {
    fn device_ptr_mut<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (cu::CUdeviceptr, SyncOnDrop<'a>) {
        self.device_ptr(stream)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).finish_non_exhaustive()
    }
}
