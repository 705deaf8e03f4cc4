//! Loading many ranges at once, as a model's tensors are.

mod copies;
mod steps;

use std::{mem::offset_of, sync::Arc};

use self::steps::{Piece, Steps, bytes_of};
use super::{
    memory::Output,
    open_drive::{Batch, OpenDrive},
};
use crate::{
    Result,
    cuda::DeviceMemory,
    error,
    file::FileSet,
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

/// Reads `runs` as batches of ranges. `arrived` gets the bytes of each step.
///
/// # Safety
/// As for [`load`].
unsafe fn by_ranges(
    drive: &OpenDrive,
    runs: Vec<Piece>,
    out: Output,
    mut arrived: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    let Steps { pieces, steps } = Steps::new(runs, REPORT_BYTES);
    let copy = out.gpu.as_ref().map(|(gpu, _)| DeviceMemory::with(&gpu.0, &pieces)).transpose()?;
    let first = copy.as_ref().map_or(pieces.as_ptr() as u64, DeviceMemory::address);
    let owner = Arc::new((out.owner, copy));
    for step in steps {
        let column = |field: usize| Indices {
            address: first + (size_of::<Piece>() * step.start + field) as u64,
            count: step.len() as u64,
            stride: size_of::<Piece>() as i64,
            bytes: 8,
            signed: false,
            padding: None,
        };
        let ranges = Ranges {
            offsets: column(offset_of!(Piece, offset)),
            lengths: column(offset_of!(Piece, bytes)),
            places: Some(column(offset_of!(Piece, place))),
            capacity: u64::MAX,
        };
        let out =
            Output { gpu: out.gpu.clone(), ..Output::host(out.address) }.owned_by(owner.clone());
        // SAFETY: the caller's promise, and the pieces are where the output is for as long as `owner` lives.
        unsafe { drive.read(&drive.whole, Batch::Ranges(ranges), out, true) }?;
        arrived(bytes_of(&pieces[step]))?;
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
/// Each array must have room for its runs, and overlap no other. The output's stream must be live.
pub unsafe fn load(
    drive: &OpenDrive,
    arrays: &[Runs],
    out: Output,
    threads: usize,
    mut progress: impl FnMut(u64, u64) -> Result<()>,
) -> Result<()> {
    let (storage, mut runs) = (drive.storage(), Vec::new());
    for (array, &Runs { offsets, length, place }) in (0..).zip(arrays) {
        for (number, &offset) in (0..).zip(offsets) {
            storage.bounds().check(offset, length)?;
            runs.push(Piece { offset, bytes: length, place: place + number * length, array });
        }
    }
    let (total, mut done) = (bytes_of(&runs), 0);
    if total == 0 {
        return Ok(());
    }
    let arrived = |bytes| {
        done += bytes;
        let is_due = done == total || done / REPORT_BYTES > (done - bytes) / REPORT_BYTES;
        if is_due { progress(done, total) } else { Ok(()) }
    };
    let before = drive.refresh(&drive.whole)?;
    match files_to_copy(drive, &out) {
        // SAFETY: the caller's promise.
        None => unsafe { by_ranges(drive, runs, out, arrived) }?,
        Some(files) => {
            if let Some((gpu, stream)) = &out.gpu {
                // SAFETY: the caller vouches for the stream.
                unsafe {
                    if gpu.0.check_stream(*stream)? {
                        return Err(error!(
                            Unsupported,
                            "a load cannot be captured in a CUDA graph"
                        ));
                    }
                    gpu.0.mark(*stream)?.wait()?;
                }
            }
            runs.iter_mut().for_each(|run| run.place = run.place.wrapping_add(out.address));
            let device = out.gpu.as_ref().map(|(gpu, _)| &gpu.0);
            // SAFETY: the caller's promise, and the stream's earlier work has ended.
            unsafe { copies::load(files, runs, device, threads, storage.timeout(), arrived) }?;
        }
    }
    drive.check_unchanged(&before)
}
