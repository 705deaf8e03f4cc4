//! Rows that are used where they are cached.

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{RowIndex, Table, gpu::integers};
use crate::{
    Result,
    engine::{
        batch::{Operation, Slots},
        memory::{Gpu, Output},
    },
    error,
    nvme::volume::Indices,
};

/// A table's cache can be *slots*, in which your kernels use its rows with no copy. It becomes that at the
/// first of these calls, and its gathers then have no cache.
impl Table {
    fn indices<I: RowIndex>(&self, address: u64, count: usize, slots: usize) -> Result<Indices> {
        if count != slots {
            return Err(error!(Usage, "there are {count} indices, but room for {slots} slots"));
        }
        Ok(Indices { padding: self.padding, ..integers::<I>(address, count) })
    }

    /// Its slots on the GPU of `stream`.
    pub fn slots(&self, stream: &CudaStream) -> Result<Slots> {
        // A forked child must not get as far as CUDA.
        self.ensure_open()?;
        self.slots_raw(Some(&Gpu::of(stream)?.0))
    }

    /// Its slots in host memory.
    pub fn slots_host(&self) -> Result<Slots> {
        self.slots_raw(None)
    }

    /// Its slots on `gpu`, or else in host memory.
    pub fn slots_raw(&self, gpu: Option<&Gpu>) -> Result<Slots> {
        let table = self.open.get()?;
        table.drive.shared.get()?.slots(&table.state, gpu)
    }

    /// Brings the rows that `indices` name into [slots](Table::slots), and writes the number of each one's to
    /// `slots`. It runs on `stream`, does not wait, and may be captured in a CUDA graph.
    ///
    /// The slots keep those rows for the work that is put on `stream` before the table's next acquire. An
    /// acquire on another stream waits for that work. A failure is left for [`Table::check`], and so is a
    /// call with more distinct rows than there are slots.
    pub fn acquire<I: RowIndex>(
        &self,
        stream: &Arc<CudaStream>,
        indices: &impl DevicePtr<I>,
        slots: &mut impl DevicePtrMut<u64>,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), (first, _read)) = (Gpu::of(stream)?, indices.device_ptr(stream));
        let list = self.indices::<I>(first, indices.len(), slots.len())?;
        let (address, _write) = slots.device_ptr_mut(stream);
        let out = Output::device(gpu, handle, address).owned_by(stream.clone());
        // SAFETY: `slots` has room, and cudarc keeps both slices for the work on the stream, which the
        // output owns.
        unsafe { self.acquire_raw(list, out, false) }
    }

    /// Acquires rows into its [slots in host memory](Table::slots_host), and waits for them.
    pub fn acquire_host<I: RowIndex>(&self, indices: &[I], slots: &mut [u64]) -> Result<()> {
        let list = self.indices::<I>(indices.as_ptr() as u64, indices.len(), slots.len())?;
        // SAFETY: the indices and the output are these slices.
        unsafe { self.acquire_raw(list, Output::host(slots.as_mut_ptr() as u64), true) }
    }

    /// Acquires with any memory, as [`Table::gather_raw`] gathers. The output gets 64 bits for each index.
    ///
    /// # Safety
    /// As for that. The output's stream must also live until its owner is dropped, which is at the table's
    /// next acquire on that GPU or its close.
    pub unsafe fn acquire_raw(&self, indices: Indices, slots: Output, check: bool) -> Result<()> {
        let table = self.open.get()?;
        let call = (Operation::Acquire, indices);
        // SAFETY: the caller's promise.
        unsafe { table.drive.shared.get()?.acquire(&table.state, call, slots, check) }
    }

    /// Starts to bring rows into slots, beside the later work on `stream`. It leaves the rows of the last
    /// acquire alone, and skips any for which there is then no room. The next acquire waits for it.
    pub fn prefetch<I: RowIndex>(
        &self,
        stream: &Arc<CudaStream>,
        indices: Arc<impl DevicePtr<I> + Send + Sync + 'static>,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), (first, _read)) = (Gpu::of(stream)?, indices.device_ptr(stream));
        let list = self.indices::<I>(first, indices.len(), indices.len())?;
        // SAFETY: the place owns the indices, which nothing can write while they are shared.
        unsafe { self.prefetch_raw(list, Output::device(gpu, handle, 0).owned_by(indices.clone())) }
    }

    /// Prefetches with indices in any memory. `place` says where they are, and its address is not used. On the
    /// host it returns once the rows have been read.
    ///
    /// # Safety
    /// The indices must be readable until the prefetch has ended, which is before the place's owner is
    /// dropped. Its stream must be live.
    pub unsafe fn prefetch_raw(&self, indices: Indices, place: Output) -> Result<()> {
        let table = self.open.get()?;
        let (call, place) = ((Operation::Prefetch, indices), Output { address: 0, ..place });
        // SAFETY: the caller's promise.
        unsafe { table.drive.shared.get()?.acquire(&table.state, call, place, false) }
    }
}
