//! Batches of byte ranges, whose offsets and lengths may stay on the GPU.

use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{Drive, Item, RowIndex, gpu::integers};
use crate::{
    Result,
    engine::{
        memory::{Gpu, Input, Output},
        open_drive::Batch,
    },
    nvme::volume::Ranges,
};

impl Drive {
    /// Reads ranges of bytes one after another into `out`, by a kernel on `stream`, and waits for it.
    /// If any is not on the drive, or does not fit, none is read.
    pub fn read_ranges<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        offsets: &impl DevicePtr<I>,
        lengths: &impl DevicePtr<I>,
        out: &mut impl DevicePtrMut<T>,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), capacity) = (Gpu::of(stream)?, out.num_bytes() as u64);
        let (ranges, _read) = packed(stream, offsets, lengths, capacity);
        let (address, _write) = out.device_ptr_mut(stream);
        // SAFETY: `out` has that capacity, and cudarc keeps all three slices for the work on the stream.
        unsafe { self.read_ranges_raw(ranges, Output::device(gpu, handle, address), true) }
    }

    /// Writes ranges of bytes that lie one after another in `data`, as [`Drive::read_ranges`] reads
    /// them. Where two overlap, each byte comes from one of them.
    pub fn write_ranges<I: RowIndex, T: Item>(
        &self,
        stream: &CudaStream,
        offsets: &impl DevicePtr<I>,
        lengths: &impl DevicePtr<I>,
        data: &impl DevicePtr<T>,
    ) -> Result<()> {
        self.ensure_open()?;
        let ((gpu, handle), (address, _use)) = (Gpu::of(stream)?, data.device_ptr(stream));
        let (ranges, _read) = packed(stream, offsets, lengths, data.num_bytes() as u64);
        // SAFETY: `data` has that capacity, and cudarc keeps all three slices for the work on the stream.
        unsafe { self.write_ranges_raw(ranges, Input::device(gpu, handle, address), true) }
    }

    /// Reads ranges into any memory. Their integers are where the output is: in the host, or on its
    /// GPU. Without `check`, a call on a GPU does not wait, leaves its failure for [`Drive::check`], and
    /// may be captured in a CUDA graph.
    ///
    /// # Safety
    /// The integers must be readable, and the ranges' capacity writable, until the read has ended,
    /// which is before the output's owner is dropped. The output's stream must be live.
    pub unsafe fn read_ranges_raw(&self, ranges: Ranges, out: Output, check: bool) -> Result<()> {
        let drive = self.shared.get()?;
        // SAFETY: the caller's promise.
        unsafe { drive.read(&drive.whole, Batch::Ranges(ranges), out, check) }
    }

    /// Writes ranges from any memory, as [`Drive::read_ranges_raw`] reads them.
    ///
    /// # Safety
    /// As for that, but the memory need only be readable.
    pub unsafe fn write_ranges_raw(&self, ranges: Ranges, data: Input, check: bool) -> Result<()> {
        let drive = self.shared.get()?;
        // SAFETY: the caller's promise.
        unsafe { drive.write(&drive.whole, Batch::Ranges(ranges), data, check) }
    }

    /// Waits for all unchecked calls on it and its tables, and returns the first failure of its own. If
    /// any is in a CUDA graph, it waits for the replays so far, and readies the graph for more replays.
    pub fn check(&self) -> Result<()> {
        let drive = self.shared.get()?;
        drive.check(&drive.whole)
    }
}

/// Ranges that follow each other in an array of `capacity` bytes, and cudarc's record of their use.
fn packed<'a, I: RowIndex>(
    stream: &'a CudaStream,
    offsets: &'a impl DevicePtr<I>,
    lengths: &'a impl DevicePtr<I>,
    capacity: u64,
) -> (Ranges, impl Sized) {
    let ((first, one), (second, other)) = (offsets.device_ptr(stream), lengths.device_ptr(stream));
    let (offsets, lengths) =
        (integers::<I>(first, offsets.len()), integers::<I>(second, lengths.len()));
    (Ranges { offsets, lengths, places: None, capacity }, (one, other))
}
