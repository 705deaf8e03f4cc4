//! Loading many ranges at once, as a model's tensors are.

mod copies;
mod prefetch;
mod steps;

use std::sync::Arc;

use self::steps::{Entry, Steps, bytes_of};
use super::{
    Drive,
    gpu::Output,
    open_drive::{Batch, OpenDrive},
};
use crate::{
    Result,
    cuda::DeviceMemory,
    error,
    file::PageCache,
    nvme::volume::{Indices, Ranges},
};

/// The bytes between two reports, and in one launch.
const REPORT_BYTES: u64 = 256 << 20;

/// Runs of a drive's bytes that follow each other in one array: a tensor, or a slice of one.
#[derive(Clone, Copy, Debug)]
pub struct Runs<'a> {
    /// Where each starts on the drive.
    pub offsets: &'a [u64],
    /// The bytes in each.
    pub length: u64,
    /// Where the first goes, from the output's address.
    pub place: u64,
}

/// Reads `entries` by NVMe commands. `arrived` gets the bytes of each step.
///
/// # Safety
/// As for [`Drive::load_raw`].
unsafe fn by_commands(
    drive: &OpenDrive,
    entries: Vec<Entry>,
    out: Output,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let Steps { list, steps } = Steps::new(entries, REPORT_BYTES);
    let copy = out.gpu.as_ref().map(|(gpu, _)| DeviceMemory::with(&gpu.0, &list)).transpose()?;
    let first = copy.as_ref().map_or(list.as_ptr() as u64, DeviceMemory::address);
    let (owner, stride) = (Arc::new((out.owner, copy)), size_of::<Entry>());
    for step in steps {
        let [offsets, lengths, places] = [0, 8, 16].map(|field| Indices {
            address: first + (stride * step.start + field) as u64,
            count: step.len() as u64,
            stride: stride as i64,
            bytes: 8,
            signed: false,
            padding: None,
        });
        let batch =
            Batch::Ranges(Ranges { offsets, lengths, places: Some(places), capacity: u64::MAX });
        let out =
            Output { gpu: out.gpu.clone(), ..Output::host(out.address) }.owned_by(owner.clone());
        // SAFETY: the caller's promise, and the list is where the output is for as long as `owner` lives.
        unsafe { drive.read(&drive.whole, batch, out, true) }?;
        arrived(bytes_of(&list[step]))?;
    }
    Ok(())
}

impl Drive {
    /// Fills many arrays in any memory, in the drive's order, and waits for them. Unless its policy is
    /// [`PageCache::Bypass`], a file's bytes go through the page cache, where the next load finds them.
    ///
    /// `progress` gets the bytes that have arrived, and those that there are, after every 256 MiB and at
    /// the end. Its error ends the load.
    ///
    /// # Safety
    /// Each array must have room for its runs, and overlap no other. The output's
    /// stream must be live. If the call is interrupted, GPU memory may be written until the output's
    /// owner is dropped.
    pub unsafe fn load_raw(
        &self,
        arrays: &[Runs],
        out: Output,
        mut progress: impl FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let (drive, mut entries) = (self.shared.get()?, Vec::new());
        for (array, &Runs { offsets, length, place }) in (0..).zip(arrays) {
            for (number, &offset) in (0..).zip(offsets) {
                drive.source.volume.check_bytes(offset, length)?;
                entries.push([offset, length, place + number * length, array]);
            }
        }
        let (total, mut done) = (bytes_of(&entries), 0);
        if total == 0 {
            return Ok(());
        }
        let arrived = |bytes| {
            done += bytes;
            let is_due = done == total || done / REPORT_BYTES > (done - bytes) / REPORT_BYTES;
            if is_due { progress(done, total) } else { Ok(()) }
        };
        let (source, volume) = (&drive.source, &drive.source.volume);
        // Only commands are put in order with a writable drive's own writes and arrays.
        let suits_copies = volume.is_identity() && !volume.is_writable() && source.path.is_none();
        let is_direct = out.gpu.is_some() && matches!(volume.on_drive(), Some(Ok(_)));
        let suits_copies = suits_copies && !is_direct;
        let files =
            volume.contents().find(|it| suits_copies && it.page_cache() != PageCache::Bypass);
        let Some(files) = files else {
            // SAFETY: the caller's promise.
            return unsafe { by_commands(&drive, entries, out, arrived) };
        };
        if let Some((gpu, stream)) = &out.gpu {
            // SAFETY: the caller vouches for the stream.
            unsafe {
                if gpu.0.check_stream(*stream)? {
                    return Err(error!(Unsupported, "a load cannot be captured in a CUDA graph"));
                }
                gpu.0.mark(*stream)?.wait()?;
            }
        }
        entries.iter_mut().for_each(|[_, _, place, _]| *place = place.wrapping_add(out.address));
        let (device, threads) =
            (out.gpu.as_ref().map(|(gpu, _)| &*gpu.0), self.options.thread_count()?);
        // SAFETY: the caller's promise, and the stream's earlier work has ended.
        unsafe { copies::load(&files, entries, device, threads, arrived) }
    }
}
