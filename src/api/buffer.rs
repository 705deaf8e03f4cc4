//! GPU memory for a drive's data, which cudarc can copy.

use std::{fmt, sync::Arc};

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys as cu};

use super::handle::Handle;
use crate::{
    Result,
    queue::{self, sys},
};

pub(super) struct Memory {
    pub buffer: queue::Buffer,
    stream: Option<Arc<CudaStream>>,
}

impl Drop for Memory {
    /// A copy that cudarc has started may still be running.
    fn drop(&mut self) {
        if let Some(stream) = &self.stream {
            stream.context().record_err(stream.synchronize());
        }
    }
}

/// GPU memory that a kernel's requests may name, from [`Queues::buffer`](crate::Queues::buffer).
///
/// cudarc takes it as bytes on the device, as in `stream.clone_dtoh(&buffer)`. Its memory is
/// freed when it is dropped or, during a launch, when that ends.
pub struct Buffer<S = Arc<CudaStream>> {
    pub(super) memory: Arc<Handle<Memory>>,
    pub(super) descriptor: sys::nvm_buffer,
    stream: S,
}

impl<S> Buffer<S> {
    pub(super) fn new(buffer: queue::Buffer, copies: Option<Arc<CudaStream>>, stream: S) -> Self {
        let descriptor = buffer.descriptor();
        let memory = Handle::new(Memory { buffer, stream: copies }, "the buffer is freed");
        Self { memory: Arc::new(memory), descriptor, stream }
    }

    /// The buffer's length in bytes.
    pub fn size(&self) -> u64 {
        self.descriptor.bytes
    }

    /// The device pointer to its first byte. In a forked child that is an error.
    pub fn address(&self) -> Result<u64> {
        self.memory.get().map(|_| self.descriptor.data)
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

impl<S> fmt::Debug for Buffer<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.size()).finish_non_exhaustive()
    }
}
