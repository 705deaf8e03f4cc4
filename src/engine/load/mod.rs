//! Loading many ranges at once, as a model's tensors are.

mod arrays;
mod copies;
mod steps;

use std::{mem, mem::offset_of, sync::Arc};

use zerocopy::{Immutable, IntoBytes};

pub use self::arrays::{Array, Runs, Strided};
use self::steps::{Steps, bytes_of};
use super::{
    memory::Output,
    open_drive::{Batch, OpenDrive},
};
use crate::{
    Result,
    cuda::DeviceMemory,
    file::{FileSet, Run},
    nvme::{
        dma::Guard,
        volume::{Indices, Ranges},
    },
};

/// The bytes between two reports.
const REPORT_BYTES: u64 = 256 << 20;
/// The most ranges in one batch.
const MOST_RANGES: usize = 1 << 18;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Range {
    offset: u64,
    bytes: u64,
    place: u64,
}

/// Reads one batch of `ranges` into `out`, whose memory `owner` keeps.
///
/// # Safety
/// As for [`load`].
unsafe fn read_ranges(
    drive: &OpenDrive,
    ranges: Vec<Range>,
    out: &Output,
    owner: &Arc<Guard>,
) -> Result<()> {
    let copy = out.gpu.as_ref().map(|(gpu, _)| DeviceMemory::with(&gpu.0, &ranges)).transpose()?;
    let first = copy.as_ref().map_or(ranges.as_ptr() as u64, DeviceMemory::address);
    let column = |field: usize| {
        Indices::column(first + field as u64, ranges.len() as u64, size_of::<Range>())
    };
    let batch = Ranges {
        offsets: column(offset_of!(Range, offset)),
        lengths: column(offset_of!(Range, bytes)),
        places: Some(column(offset_of!(Range, place))),
        capacity: u64::MAX,
    };
    let out = Output { gpu: out.gpu.clone(), ..Output::host(out.address) }
        .owned_by((owner.clone(), copy));
    // SAFETY: the caller's promise. The ranges are where the output is, for as long as a kernel may read them.
    unsafe { drive.read(&drive.whole, Batch::Ranges(batch), out, true) }
}

/// Reads `arrays` as batches of ranges. `arrived` gets the bytes of each step.
///
/// # Safety
/// As for [`load`].
unsafe fn by_ranges(
    drive: &OpenDrive,
    arrays: Vec<Array>,
    mut out: Output,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let (steps, owner) =
        (Steps::new(arrays, REPORT_BYTES), Arc::new(mem::replace(&mut out.owner, Box::new(()))));
    for step in &steps.steps {
        let runs = step.iter().flat_map(|piece| steps.runs(piece, steps.place_of(piece)));
        let mut ranges = runs
            .map(|Run { offset, bytes, address }| Range { offset, bytes, place: address })
            .peekable();
        while ranges.peek().is_some() {
            // SAFETY: the caller's promise.
            unsafe {
                read_ranges(drive, ranges.by_ref().take(MOST_RANGES).collect(), &out, &owner)
            }?;
        }
        arrived(bytes_of(step))?;
    }
    Ok(())
}

/// The drive's files, if plain reads and copies suit a load into `out`.
fn files_to_copy<'a>(drive: &'a OpenDrive, out: &Output) -> Option<&'a Arc<FileSet>> {
    let storage = drive.storage();
    let is_direct = out.gpu.is_some() && matches!(storage.on_drive(), Some(Ok(_)));
    // Only batches are put in order with a writable drive's own writes and arrays.
    let needs_batches = storage.is_writable() || drive.source.options.path.is_some() || is_direct;
    storage.only_file_set().filter(|files| !needs_batches && files.admits_loads())
}

/// Fills `arrays` from `drive`, on up to `threads`. See [`Drive::load_raw`](crate::Drive::load_raw).
///
/// # Safety
/// Each array must have room for its bytes, and overlap no other. The output's stream must be live.
pub unsafe fn load(
    drive: &OpenDrive,
    arrays: Vec<Array>,
    out: Output,
    threads: usize,
    mut progress: impl FnMut(u64, u64) -> Result<()>,
) -> Result<()> {
    let (total, mut done) = (arrays.iter().map(|array| array.bytes).sum(), 0);
    if total == 0 {
        return Ok(());
    }
    let arrived = |bytes| {
        done += bytes;
        let is_due = done == total || done / REPORT_BYTES > (done - bytes) / REPORT_BYTES;
        if is_due { progress(done, total) } else { Ok(()) }
    };
    let before = drive.refresh(&drive.whole)?;
    // SAFETY: the caller's promise, and the copies begin once the stream's earlier work has ended.
    unsafe {
        match files_to_copy(drive, &out) {
            None => by_ranges(drive, arrays, out, arrived)?,
            Some(files) => {
                out.wait_for_stream("a load")?;
                copies::load(drive, files, arrays, &out, threads, arrived)?;
            }
        }
    }
    drive.check_unchanged(&before)
}
